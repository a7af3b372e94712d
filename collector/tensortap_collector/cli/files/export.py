"""`tensortap export`: stored batches to a file, to standard output or to an endpoint."""

import base64
import contextlib
import dataclasses
import gzip
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from tensortap_collector.cli import options
from tensortap_collector.cli.client import Api
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.files.otlp_file import line_for
from tensortap_collector.cli.files.tally import Tally, progress
from tensortap_collector.cli.output import Terminal, printable
from tensortap_collector.otlp.batch import Batch, Signal, items_in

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


EXAMPLES = """\
tensortap export --since 15m -o incident.jsonl.gz
tensortap export --since 2026-03-01T10:00Z --until 2026-03-01T10:20Z --service llm > llm.jsonl
tensortap export --since 1h --signal traces --to grpc://jaeger:4317
"""


def _file(meaning: str) -> Any:
    # Unchecked by Typer, whose message would quote a secret that was given in place of its file.
    return typer.Option(metavar="FILE", help=meaning, readable=False)


def export(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write here, gzipped if it ends in .gz."
        ),
    ] = None,
    since: options.Since = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="AGE", callback=options.moment, help="Only before an age or a time."),
    ] = None,
    signal: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only traces, logs or metrics. May be repeated."),
    ] = None,
    service: options.Service = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="Replay to grpc://HOST:PORT or http://HOST:PORT."),
    ] = None,
    to_headers_file: Annotated[Path | None, _file("Lines of NAME: VALUE, for --to.")] = None,
    to_ca_file: Annotated[Path | None, _file("Trust these PEM certificates, for --to.")] = None,
    to_cert_file: Annotated[Path | None, _file("A client certificate, for --to.")] = None,
    to_key_file: Annotated[Path | None, _file("That certificate's key.")] = None,
    url: options.Url = options.DEFAULT_URL,
    as_json: Annotated[
        bool, typer.Option("--json", help="With -o or --to, print the totals as JSON.")
    ] = False,
) -> None:
    """Write stored data as OTLP JSON lines, or replay it."""
    # Imported late: protobuf and gRPC would slow every command's start.

    credentials = (to_headers_file, to_ca_file, to_cert_file, to_key_file)
    if to is not None and output:
        fail("give --output or --to, not both", Exit.USAGE)
    if to is None and any(credentials):
        fail("the options that start with --to- need --to", Exit.USAGE)
    filters = {"since": since, "until": until, "signal": ",".join(signal or ()), "service": service}
    batches = fetch(Api(url), filters)
    if to is not None:
        from tensortap_collector.cli.files.replay import destination_of, replaying

        with replaying(destination_of(to, *credentials), warn_once()) as send:
            replay(batches, send, to, as_json=as_json)
    elif output and str(output) != "-":
        save(batches, output, as_json=as_json)
    else:
        stream(batches)
