"""Sends exported batches to an OTLP endpoint, for `tensortap export --to`."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from pydantic import ValidationError

from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.export.client import GrpcTransport, HttpTransport
from tensortap_collector.export.outcome import Accepted, Objection, Refused, Transport, TryLater
from tensortap_collector.export.sender import halve
from tensortap_collector.otlp.batch import SERVICES, Signal
from tensortap_collector.secret_file import read_secret
from tensortap_collector.settings import Destination

_PAUSES = (0.25, 0.5, 1, 2, 4, 8)  # seconds before each retry
_LONGEST_PAUSE = 60
_SMALLEST_HALVED_BYTES = 64 << 10  # Below this, "too large" more likely means a quota.


def destination_of(
    endpoint: str, headers: Path | None, ca: Path | None, cert: Path | None, key: Path | None
) -> Destination:
    fields = {"ca_file": ca, "cert_file": cert, "key_file": key}
    try:
        return Destination.model_validate(
            {"endpoint": endpoint, "headers": _read_headers(headers) if headers else {}, **fields}
        )
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0]) if first["loc"] else ""
        option = f"--to-{field.replace('_', '-')}" if field in fields else "--to"
        fail(f"{option}: {first['msg'].removeprefix('Value error, ')}", Exit.USAGE)


def _read_headers(path: Path) -> dict[str, str]:
    try:
        lines = read_secret(path).splitlines()
    except ValueError as error:
        fail(f"--to-headers-file: {error}", Exit.USAGE)
    found = [re.fullmatch(r"([\w.-]+)\s*:\s*(.+)", line.strip()) for line in lines if line.strip()]
    if not all(found):
        fail("--to-headers-file: each line must look like NAME: VALUE", Exit.USAGE)
    return {match[1]: match[2] for match in found if match}


class Replay:
    """Unlike the collector's own export, it gives up on a silent endpoint: somebody is waiting."""

    def __init__(self, transport: Transport, endpoint: str, warn: Callable[[str], None]) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._warn = warn
        self._unwanted: set[Signal] = set()
        self._has_answered = False

    async def send(self, signal: Signal, data: bytes, items: int) -> int:
        """Return how many of the items were accepted."""
        if signal in self._unwanted:
            return 0
        answer = await self._answer(signal, data)
        if isinstance(answer, Accepted):
            return items - max(0, min(self._rejected(signal, answer), items))
        if answer.objection is Objection.CREDENTIALS:
            fail(
                f"{self._endpoint} denied it ({answer.reason}). See --to-headers-file.", Exit.DENIED
            )
        if (
            answer.objection is Objection.SIZE
            and len(data) > _SMALLEST_HALVED_BYTES
            and (halves := halve(signal, data))
        ):
            return sum([await self.send(signal, *half) for half in halves])
        if answer.objection is Objection.SIGNAL:
            self._unwanted.add(signal)
            self._warn(f"{self._endpoint} takes no {signal} ({answer.reason}); see --signal")
        else:
            self._warn(f"{self._endpoint} refused {signal}: {answer.reason}")
        return 0

    async def _answer(self, signal: Signal, data: bytes) -> Accepted | Refused:
        # One that has never answered is more likely mistyped than restarting.
        pauses = iter(_PAUSES if self._has_answered else _PAUSES[:3])
        while isinstance(outcome := await self._transport.send(signal, data), TryLater):
            if (pause := next(pauses, None)) is None:
                fail(f"cannot deliver to {self._endpoint} ({outcome.reason})", Exit.UNREACHABLE)
            await asyncio.sleep(min(max(pause, outcome.delay_seconds), _LONGEST_PAUSE))
        self._has_answered = True
        return outcome

    def _rejected(self, signal: Signal, answer: Accepted) -> int:
        try:
            partial = SERVICES[signal].response_type.FromString(answer.response).partial_success
        except DecodeError:  # Some receivers answer a success with text.
            return 0
        if rejected := int(getattr(partial, SERVICES[signal].rejected_field)):
            self._warn(f"{self._endpoint} rejected some {signal}: {partial.error_message}")
        return rejected


@contextlib.contextmanager
def replaying(
    destination: Destination, warn: Callable[[str], None]
) -> Iterator[Callable[[Signal, bytes, int], int]]:
    """Yields `Replay.send`, as a plain function."""

    async def connect() -> Transport:  # A gRPC channel belongs to the loop that made it.
        return GrpcTransport(destination) if destination.uses_grpc else HttpTransport(destination)

    with asyncio.Runner() as runner:
        transport = runner.run(connect())
        replay = Replay(transport, destination.endpoint, warn)
        try:
            yield lambda signal, data, items: runner.run(replay.send(signal, data, items))
        finally:
            runner.run(transport.close())
