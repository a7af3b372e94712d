"""`tensortap collector`."""

from pathlib import Path
from typing import Annotated

import typer

from tensortap_collector.cli.failure import Exit, fail

EXAMPLES = """\
tensortap collector
tensortap collector --grpc 0.0.0.0:4317 --redis redis://redis:6379
tensortap collector --export grpc://jaeger:4317
tensortap collector --config collector.toml
"""


def collector(
    grpc: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Where to serve OTLP/gRPC. [default: 127.0.0.1:4317]"
        ),
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where to serve OTLP/HTTP and the API. [default: 127.0.0.1:4318]",
        ),
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the collector's private Redis keeps its files."),
    ] = None,
    redis: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Use this Redis instead of a private one."),
    ] = None,
    export: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="Forward everything to grpc://HOST:PORT or http://HOST:PORT. May be repeated.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Read settings from a file. Options override it."),
    ] = None,
) -> None:
    """Receive, store and export telemetry until stopped."""
    # The server takes longer to import than the other commands take to run.
    from tensortap_collector.server import run
    from tensortap_collector.settings import StartupError, load_settings

    try:
        settings = load_settings(
            config, grpc=grpc, http=http, data_dir=data_dir, redis=redis, export=export or None
        )
    except StartupError as error:
        fail(str(error), Exit.USAGE)
    try:
        run(settings)
    except StartupError as error:
        fail(str(error))
