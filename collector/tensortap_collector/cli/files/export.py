"""`tensortap export`: stored batches to a file, to standard output or to an endpoint.

A batch with one record in the time range is exported whole. Issues are not exported, since an
importing collector finds them again in the records. Nor are their statuses, heartbeats or live
settings.
"""

import asyncio
import base64
import contextlib
import dataclasses
import gzip
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import typer
from pydantic import ValidationError

from tensortap_collector.cli.client import Api
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.files.otlp_file import line_for
from tensortap_collector.cli.files.tally import Tally, progress
from tensortap_collector.cli.output import Terminal
from tensortap_collector.export.client import Transport, delivery_of, transport_to
from tensortap_collector.formats import printable
from tensortap_collector.otlp.batch import Batch, Signal, items_in
from tensortap_collector.secret_file import read_secret
from tensortap_collector.settings import Destination
from tensortap_proto import wire
from tensortap_proto.otlp import Backoff, Cause, Objection, Refused, TryAgain

Batches = Iterable[tuple[Batch, str]]  # with their ids

_MOST_WARNINGS = 10
# Failures in a row: about 15 s, and 1 s for an endpoint that is more likely mistyped than away.
_MOST_FAILURES, _MOST_AT_FIRST = 9, 4


def fetch(api: Api, filters: Mapping[str, str | None]) -> Batches:
    cursor = None
    while True:
        page = api.get("batches", limit=1000, cursor=cursor, **filters)
        for each in page["batches"]:
            yield Batch(Signal(each["signal"]), base64.b64decode(each["data"])), each["id"]
        if (cursor := page["next_cursor"]) is None:
            return


def stream(batches: Batches) -> None:
    try:
        tally = _write(batches, sys.stdout.buffer.write, hidden=sys.stdout.isatty())
        sys.stdout.flush()
    except BrokenPipeError:
        Terminal().on_broken_pipe()
        return
    except OSError as error:
        fail(f"cannot write: {error.strerror}")
    print(f"Exported {tally}.", file=sys.stderr)


def save(batches: Batches, path: Path, *, as_json: bool) -> None:
    try:
        with _whole_or_not_at_all(path) as draft, draft.open("wb") as file:
            if path.suffix == ".gz":
                with gzip.GzipFile(path.name, "wb", 3, file) as packed:
                    tally = _write(batches, packed.write)
            else:
                tally = _write(batches, file.write)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    _report(tally, str(path), refused=0, as_json=as_json)


def replay(batches: Batches, destination: Destination, endpoint: str, *, as_json: bool) -> None:
    async def connect() -> Transport:  # A gRPC channel belongs to the loop that made it.
        return transport_to(destination)

    tally, refused = Tally(), 0
    with asyncio.Runner() as runner:
        transport = runner.run(connect())
        sender = Replay(transport, destination.endpoint)
        try:
            with progress("Replaying") as show:
                for batch, _ in batches:
                    items = items_in(batch.signal, batch.request)
                    accepted = runner.run(sender.send(batch.signal, batch.data, items))
                    tally.add(batch.signal, accepted)
                    refused += items - accepted
                    show(str(tally), 0, None)
        except (typer.Exit, KeyboardInterrupt):
            if tally.total:
                print(f"Stopped after {tally}.", file=sys.stderr)
            raise
        finally:
            runner.run(transport.close())
    _report(tally, endpoint, refused=refused, as_json=as_json)
    if refused:
        raise typer.Exit(Exit.FAILED)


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

    def __init__(self, transport: Transport, endpoint: str) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._warned: set[str] = set()
        self._unwanted: set[Signal] = set()
        self._has_answered = False

    async def send(self, signal: Signal, data: bytes, items: int) -> int:
        """Return how many of the items were accepted."""
        delivery, backoff = delivery_of(signal, wire.Batch(data, items)), Backoff()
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

    def _warn(self, message: str) -> None:
        """Print each message once, and only the first few."""
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            print(printable(f"tensortap: {message[:500]}"), file=sys.stderr)


def _write(batches: Batches, write: Callable[[bytes], object], *, hidden: bool = False) -> Tally:
    tally = Tally()
    with progress("Exporting", hidden=hidden) as show:
        for batch, batch_id in batches:
            write(line_for(batch, batch_id))
            tally.add(batch.signal, items_in(batch.signal, batch.request))
            show(str(tally), 0, None)
    return tally


@contextlib.contextmanager
def _whole_or_not_at_all(path: Path) -> Iterator[Path]:
    """A failed export must not replace a good file, or pass for a complete one."""
    if path.exists() and not path.is_file():  # a pipe or a device, which must stay one
        yield path
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".tensortap-export-{os.getpid()}")
    try:
        draft.touch(path.stat().st_mode & 0o777 if path.exists() else 0o666)
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _report(tally: Tally, target: str, *, refused: int, as_json: bool) -> None:
    if as_json:
        Terminal().json({"to": target, **dataclasses.asdict(tally), "refused": refused})
    else:
        rest = f"; it refused {refused:,} more" if refused else ""
        Terminal().write(f"Exported {tally} to {target}{rest}.")
