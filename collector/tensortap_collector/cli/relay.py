"""`tensortap relay`."""

from pathlib import Path
from typing import Annotated

import typer

from tensortap_collector.cli import options
from tensortap_collector.cli.serving import serve

EXAMPLES = """\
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
