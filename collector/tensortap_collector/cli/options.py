"""The options that commands share."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from tensortap_collector.cli.failure import Exit, note

DEFAULT_URL = "http://127.0.0.1:4318"

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_AGE_PART = r"([0-9]{1,12}(?:\.[0-9]+)?)([smhdw])"
_LONGEST_AGE = 50 * 365 * 86400


def moment(option: typer.CallbackParam, value: str | None) -> str | None:
    """An age or a time, as the API takes it. Without a zone, a time is local, as in tables."""
    if not (value := (value or "").strip()):
        return None
    if re.fullmatch(f"({_AGE_PART})+", value):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_AGE_PART, value))
        return f"{min(seconds, _LONGEST_AGE):.3f}s"
    try:
        if re.match("[0-9]{1,2}:", value):
            clock = time.fromisoformat(value if value[2:3] == ":" else f"0{value}")
            given = datetime.combine(date.today(), clock)
        else:
            given = datetime.fromisoformat(value)
        return given.astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        note(
            f"{option.opts[0]} takes an age such as 90s, 15m, 1h30m or 7d,"
            " or a time such as 10:30 or 2026-03-01T10:30:00Z"
        )
        raise typer.Exit(Exit.USAGE) from None


def as_time(value: str) -> datetime:
    """What `moment` returned, by this machine's clock."""
    if value.endswith("s"):
        return datetime.now(UTC) - timedelta(seconds=float(value[:-1]))
    return datetime.fromisoformat(value)


def seen_since(since: str | None) -> Callable[[Mapping[str, Any]], bool] | None:
    if since is None:
        return None
    start = as_time(since)
    return lambda item: datetime.fromisoformat(item["last_seen"]) >= start


Url = Annotated[
    str,
    typer.Option("--url", envvar="TENSORTAP_URL", metavar="URL", help="The collector's HTTP port."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the API's answer as JSON.")]
Limit = Annotated[int, typer.Option(min=1, metavar="N", help="Fetch at most this many.")]
Service = Annotated[str | None, typer.Option(metavar="NAME", help="Only this service.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")]
Worker = Annotated[str | None, typer.Option(metavar="ID", help="Only this worker.")]
Since = Annotated[
    str | None,
    typer.Option(
        metavar="AGE",
        callback=moment,
        help="Only since an age (90s, 15m, 1h30m, 7d) or a time (10:30, 2026-03-01T10:30:00Z).",
    ),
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
