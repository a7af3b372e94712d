"""`tensortap collector`."""

from pathlib import Path
from typing import Annotated

import typer

from tensortap_collector.cli import options
from tensortap_collector.cli.serving import serve

EXAMPLES = """\
tensortap collector
TENSORTAP_INGEST_TOKEN_FILE=token tensortap collector --grpc 0.0.0.0:4317
tensortap collector --redis redis://redis:6379 --roles ingest --workers 4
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
    roles: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="What to do. [default: ingest,export,query]"),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Serve with this many processes. [default: 1]")
    ] = None,
    tls_cert_file: options.TlsCertFile = None,
    tls_key_file: options.TlsKeyFile = None,
    tls_client_ca_file: options.TlsClientCaFile = None,
    insecure: options.Insecure = None,
    config: options.Config = None,
) -> None:
    """Receive, store and export telemetry until stopped.

    Tokens come from TENSORTAP_INGEST_TOKEN, TENSORTAP_READ_TOKEN and TENSORTAP_ADMIN_TOKEN, or from
    the files that those names with _FILE give.
    """
    # The server takes longer to import than the other commands take to run.
    from tensortap_collector.server import run
    from tensortap_collector.settings import Settings

    serve(
        run,
        Settings,
        config,
        grpc=grpc,
        http=http,
        data_dir=data_dir,
        redis=redis,
        export=export or None,
        roles=",".join(roles) if roles else None,
        workers=workers,
        tls_cert_file=tls_cert_file,
        tls_key_file=tls_key_file,
        tls_client_ca_file=tls_client_ca_file,
        insecure=insecure,
    )
