"""The options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:4318"

Url = Annotated[
    str,
    typer.Option("--url", envvar="TENSORTAP_URL", metavar="URL", help="The collector's HTTP port."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the API's answer as JSON.")]
Limit = Annotated[int, typer.Option(min=1, metavar="N", help="Fetch at most this many.")]
Service = Annotated[str | None, typer.Option(metavar="NAME", help="Only this service.")]
Worker = Annotated[str | None, typer.Option(metavar="ID", help="Only this worker.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="AGE", help="Only since an age (90s, 15m, 2h, 7d) or an RFC 3339 time."),
]

# For the commands that listen. None means not given, so that a variable or the file applies.
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE.toml", help="Read settings from a file. Options override it."),
]
Insecure = Annotated[
    bool | None, typer.Option("--insecure", help="Listen beyond loopback without tokens.")
]
TlsCertFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Serve TLS with this PEM certificate.")
]
TlsKeyFile = Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's key.")]
TlsClientCaFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Require a client certificate from these authorities."),
]
