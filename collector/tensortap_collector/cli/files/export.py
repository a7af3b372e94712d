"""`tensortap export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tensortap_collector.cli import options
from tensortap_collector.cli.api import Api
from tensortap_collector.cli.failure import Exit, fail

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
    from tensortap_collector.cli.files import exporting

    credentials = (to_headers_file, to_ca_file, to_cert_file, to_key_file)
    if to is not None and output:
        fail("give --output or --to, not both", Exit.USAGE)
    if to is None and any(credentials):
        fail("the options that start with --to- need --to", Exit.USAGE)
    filters = {"since": since, "until": until, "signal": ",".join(signal or ()), "service": service}
    batches = exporting.fetch(Api(url), filters)
    if to is not None:
        from tensortap_collector.cli.files.replay import destination_of, replaying

        with replaying(destination_of(to, *credentials), exporting.warn_once()) as send:
            exporting.replay(batches, send, to, as_json=as_json)
    elif output and str(output) != "-":
        exporting.save(batches, output, as_json=as_json)
    else:
        exporting.stream(batches)
