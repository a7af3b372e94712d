"""Sends exported batches to an OTLP endpoint, for `tensortap export --to`."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import ValidationError

from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.export.client import Transport, delivery_of, transport_to
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.secret_file import read_secret
from tensortap_collector.settings import Destination
from tensortap_proto.otlp import Backoff, Cause, Objection, Refused, TryAgain
from tensortap_proto.wire import Batch

# Failures in a row: about 15 s, and 1 s for an endpoint that is more likely mistyped than away.
_MOST_FAILURES, _MOST_AT_FIRST = 9, 4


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
    """Sends batches to one endpoint, and ends the command if that stays away."""

    def __init__(self, transport: Transport, endpoint: str, warn: Callable[[str], None]) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._warn = warn
        self._unwanted: set[Signal] = set()
        self._has_answered = False

    async def send(self, signal: Signal, data: bytes, items: int) -> int:
        """Return how many of the items were accepted."""
        delivery, backoff = delivery_of(signal, Batch(data, items)), Backoff()
        while signal not in self._unwanted and (part := delivery.next_part()):
            outcome = await self._transport.send(signal, part.payload)
            if isinstance(outcome, Refused):
                self._check_objection(signal, outcome)
            if not isinstance(outcome, TryAgain):
                self._has_answered = True
                backoff.reset()
            if again := delivery.record(outcome):
                await self._pause(again, backoff)
        if delivery.lost and signal not in self._unwanted:
            verb = "refused" if delivery.refused else "rejected some"
            self._warn(f"{self._endpoint} {verb} {signal}: {delivery.reason}")
        return delivery.accepted

    def _check_objection(self, signal: Signal, refusal: Refused) -> None:
        if refusal.objection is Objection.CREDENTIALS:
            message = f"{self._endpoint} denied it ({refusal.reason}). See --to-headers-file."
            fail(message, Exit.DENIED)
        if refusal.objection is Objection.SIGNAL:
            self._unwanted.add(signal)
            self._warn(f"{self._endpoint} takes no {signal} ({refusal.reason}); see --signal")

    async def _pause(self, again: TryAgain, backoff: Backoff) -> None:
        self._has_answered |= again.cause in (Cause.THROTTLED, Cause.FAILED)
        if backoff.failures >= (_MOST_FAILURES if self._has_answered else _MOST_AT_FIRST):
            fail(f"cannot deliver to {self._endpoint} ({again.reason})", Exit.UNREACHABLE)
        await asyncio.sleep(backoff.next_delay(again))


@contextlib.contextmanager
def replaying(
    destination: Destination, warn: Callable[[str], None]
) -> Iterator[Callable[[Signal, bytes, int], int]]:
    """Yields `Replay.send`, as a plain function."""

    async def connect() -> Transport:  # A gRPC channel belongs to the loop that made it.
        return transport_to(destination)

    with asyncio.Runner() as runner:
        transport = runner.run(connect())
        replay = Replay(transport, destination.endpoint, warn)
        try:
            yield lambda signal, data, items: runner.run(replay.send(signal, data, items))
        finally:
            runner.run(transport.close())
