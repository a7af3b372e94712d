"""`tensortap collector` and `tensortap relay`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from tensortap_collector.cli import options
from tensortap_collector.cli.failure import Exit, fail, note
from tensortap_collector.cli.variables import unknown_variables

if TYPE_CHECKING:
    from tensortap_collector.settings import ListenerSettings


S = TypeVar("S", bound="ListenerSettings")


def serve(run: Callable[[S], None], model: type[S], config: Path | None, **flags: object) -> None:
    from tensortap_collector.settings import StartupError, load  # slow to import

    for sentence in unknown_variables():
        note(sentence)
    try:
        settings = load(model, config, **flags)
    except StartupError as error:
        fail(str(error), Exit.USAGE)
    try:
        run(settings)
    except StartupError as error:
        fail(str(error))


COLLECTOR_EXAMPLES = """\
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
    the files that those names with _FILE give. No flag takes one, because other users can read a
    command line.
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


RELAY_EXAMPLES = """\
tensortap relay --upstream grpc://collector:4317
tensortap relay --upstream grpcs://collector:4317 --grpc unix:/run/tensortap/relay.sock
tensortap relay --config relay.toml
"""


def relay(
    upstream: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The collector: grpc://HOST:PORT, http://HOST:PORT (grpcs, https), or unix:PATH.",
        ),
    ] = None,
    grpc: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Where to serve OTLP/gRPC: HOST:PORT or unix:PATH. [default: 127.0.0.1:4317]",
        ),
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Where to serve OTLP/HTTP, the probes and /metrics. [default: 127.0.0.1:4318]",
        ),
    ] = None,
    spool_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where batches wait. Share it with the workers."),
    ] = None,
    tls_cert_file: options.TlsCertFile = None,
    tls_key_file: options.TlsKeyFile = None,
    tls_client_ca_file: options.TlsClientCaFile = None,
    insecure: options.Insecure = None,
    config: options.Config = None,
) -> None:
    """Keep workers' telemetry on disk and forward it, until stopped."""
    # The server takes longer to import than the other commands take to run.
    from tensortap_collector.relay.server import run
    from tensortap_collector.relay.settings import RelaySettings

    serve(
        run,
        RelaySettings,
        config,
        upstream=upstream,
        grpc=grpc,
        http=http,
        spool_dir=spool_dir,
        tls_cert_file=tls_cert_file,
        tls_key_file=tls_key_file,
        tls_client_ca_file=tls_client_ca_file,
        insecure=insecure,
    )
