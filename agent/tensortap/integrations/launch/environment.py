"""The environment through which `tensortap run` reaches a program and its children.

That goes by PYTHONPATH. So `python -I`, `-E` and `-S`, and a child that is given another
PYTHONPATH, run without the agent.
"""

import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tensortap._base import env, redaction
from tensortap._base.guard import guard
from tensortap._delivery.destination import read_destination
from tensortap._delivery.settings import read_settings
from tensortap.integrations.process import check_environment
from tensortap_proto import attributes as names

WATCH = "TENSORTAP_RUN_WATCH"

_STARTUP = str(Path(__file__).with_name("startup"))


@env.collect_warnings()  # The program's own agent gives them.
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


@functools.cache  # One `tensortap run` may be inside another.
def start(init: Callable[[], object]) -> None:
    """In the program, start the agent as those variables say."""
    if any("multiprocessing.resource_tracker" in argument for argument in sys.orig_argv):
        return  # It runs none of the program's code.
    init()
    if env.flag(WATCH, default=False) and not env.flag("OTEL_SDK_DISABLED", default=False):
        from tensortap.integrations.launch import discovery

        discovery.install()


@env.collect_warnings()
def deliver_what_is_left(pid: int, status: int, *, timeout: float) -> None:
    """Send the spools, and report the crashes, of the program that has ended and its children."""
    with guard:  # Nothing here may change the program's exit status.
        if env.flag("OTEL_SDK_DISABLED", default=False):
            return
        from tensortap._delivery.spool.crash import note_child_exit
        from tensortap._delivery.spool.recovery import SpoolRecovery

        settings = read_settings()
        if settings.spool_root is not None and settings.destinations:
            redaction.use_patterns(redaction.read_patterns(None))
            note_child_exit(settings.spool_root.path, pid, status)
            SpoolRecovery.of(settings).sweep_until(time.monotonic() + timeout)


def _as_url(endpoint: str) -> str:
    """In the variable, a bare host:port means TLS. The option means what `init`'s argument does."""
    destination = read_destination("traces", endpoint)
    if destination.socket is not None:
        return destination.address
    if endpoint.startswith(("http://", "https://")):
        return endpoint
    scheme = "https" if destination.tls else "http"
    return f"{scheme}://{destination.address}{destination.path.removesuffix('/v1/traces')}"


def _check() -> None:
    env.flag(WATCH, default=False)
    read_settings()
    redaction.read_patterns(None)
    check_environment()
