"""The environment through which `tensortap run` reaches a program and its children."""

import inspect
import os
from pathlib import Path
from typing import Any

from tensortap import _environment as env
from tensortap_proto import attributes as names

WATCH = "TENSORTAP_RUN_WATCH"

_STARTUP = str(Path(__file__).with_name("startup"))


def prepare(*, service: str | None, program: str, endpoint: str | None, watch: bool) -> None:
    """Set this process's variables. Raises ValueError for a setting that `init` would refuse."""
    if watch:
        os.environ[WATCH] = "true"
    if endpoint is not None:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = _as_url(endpoint)
        for signal in ("TRACES", "LOGS"):
            os.environ.pop(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", None)
    if not env.flag("OTEL_SDK_DISABLED", default=False):
        _check()
        resource = env.pairs(env.first("OTEL_RESOURCE_ATTRIBUTES"))
        if service or not (env.first("OTEL_SERVICE_NAME") or names.SERVICE_NAME in resource):
            os.environ["OTEL_SERVICE_NAME"] = service or program
    paths = (_STARTUP, os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _as_url(endpoint: str) -> str:
    """In the variable, a bare host:port means TLS. The option means what `init`'s argument does."""
    from tensortap.delivery.destination import read_destination

    destination = read_destination("traces", endpoint)
    if endpoint.startswith(("http://", "https://")):
        return endpoint
    scheme = "https" if destination.tls else "http"
    return f"{scheme}://{destination.address}{destination.path.removesuffix('/v1/traces')}"


def _check() -> None:
    from tensortap._settings import read_settings
    from tensortap.logs import setup

    env.flag(WATCH, default=False)
    no_arguments: dict[str, Any] = dict.fromkeys(inspect.signature(read_settings).parameters)
    read_settings(**no_arguments)
    setup.activate(None)
    setup.deactivate()
