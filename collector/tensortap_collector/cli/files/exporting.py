"""Takes stored batches to a file, to standard output or to an endpoint."""

import base64
import contextlib
import dataclasses
import gzip
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import typer

from tensortap_collector.batch import Batch, Signal
from tensortap_collector.cli.api import Api
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.files.otlp_file import line_for
from tensortap_collector.cli.files.tally import Tally, progress
from tensortap_collector.cli.terminal import Terminal, printable
from tensortap_collector.otlp_services import items_in

Batches = Iterable[tuple[Batch, str]]  # with their ids

_MOST_WARNINGS = 10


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


def replay(
    batches: Batches, send: Callable[[Signal, bytes, int], int], endpoint: str, *, as_json: bool
) -> None:
    tally, refused = Tally(), 0
    try:
        with progress("Replaying") as show:
            for batch, _ in batches:
                items = items_in(batch.signal, batch.request)
                accepted = send(batch.signal, batch.data, items)
                tally.add(batch.signal, accepted)
                refused += items - accepted
                show(str(tally), 0, None)
    except (typer.Exit, KeyboardInterrupt):
        if tally.total:
            print(f"Stopped after {tally}.", file=sys.stderr)
        raise
    _report(tally, endpoint, refused=refused, as_json=as_json)
    if refused:
        raise typer.Exit(Exit.FAILED)


def warn_once() -> Callable[[str], None]:
    """A function that prints each message once, and only the first few."""
    said: set[str] = set()

    def warn(message: str) -> None:
        if message not in said and len(said) < _MOST_WARNINGS:
            said.add(message)
            print(printable(f"tensortap: {message[:500]}"), file=sys.stderr)

    return warn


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
