"""The options of `tensortap export` and `tensortap import`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tensortap_collector.cli import options
from tensortap_collector.cli.client import Api
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.output import Terminal

EXPORT_EXAMPLES = """\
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
    from tensortap_collector.cli.files.export import destination_of, fetch, replay, save, stream

    credentials = (to_headers_file, to_ca_file, to_cert_file, to_key_file)
    if to is not None and output:
        fail("give --output or --to, not both", Exit.USAGE)
    if to is None and any(credentials):
        fail("the options that start with --to- need --to", Exit.USAGE)
    filters = {"since": since, "until": until, "signal": ",".join(signal or ()), "service": service}
    batches = fetch(Api(url), filters)
    if to is not None:
        replay(batches, destination_of(to, *credentials), to, as_json=as_json)
    elif output and str(output) != "-":
        save(batches, output, as_json=as_json)
    else:
        stream(batches)


IMPORT_EXAMPLES = """\
tensortap import incident.jsonl.gz
tensortap import trace.json.gz
tensortap import --service llm onnxruntime_profile_*.json
"""


def import_(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Plain or gzipped. - is standard input.",
            readable=False,  # One unreadable file must not stop the others.
        ),
    ],
    url: options.Url = options.DEFAULT_URL,
    service: Annotated[
        str | None, typer.Option(metavar="NAME", help="Store everything under this service.")
    ] = None,
    max_spans: Annotated[
        int,
        typer.Option(min=1, max=400_000, metavar="N", help="Keep a profile's N longest spans."),
    ] = 50_000,
    as_json: Annotated[bool, typer.Option("--json", help="Print the imports as JSON.")] = False,
) -> None:
    """Store OTLP JSON, or PyTorch and ONNX Runtime profiles.

    It both reads and sends, so with tokens it needs the admin token.
    """
    # Imported late: protobuf and the agent would slow every command's start.
    from tensortap_collector.cli.files.import_ import import_file

    api = Api(url, denial="an import both reads and sends, so it needs the admin token")
    terminal = Terminal()
    results = []
    for path in files:
        if result := import_file(api, path, service=service, max_spans=max_spans):
            results.append(result)
            if not as_json:
                terminal.write(str(result))
    if as_json:
        terminal.json({"imports": [result.document() for result in results]})
    if len(results) < len(files) or any(result.problems for result in results):
        raise typer.Exit(Exit.FAILED)
