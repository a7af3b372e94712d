"""The agent's settings, read as `init` reads them, and the checks that depend on them."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

from tensortap import _environment as env
from tensortap import _redaction
from tensortap._settings import Settings, read_settings
from tensortap.logs import setup
from tensortap_collector.cli.doctor import endpoint as endpoint_checks
from tensortap_collector.cli.doctor import spool
from tensortap_collector.cli.doctor.finding import Finding, failed, ok, skipped, warning
from tensortap_collector.cli.variables import unknown_variables

_OF_DELIVERY = ("endpoint", "tls", "token")


def check(wanted: Collection[str], *, endpoint: str | None, timeout: float) -> Iterator[Finding]:
    doubts = [
        warning("settings", sentence, fix="Correct its name, or unset it.")
        for sentence in (unknown_variables() if "settings" in wanted else ())
    ]
    yield from doubts
    try:
        settings = _read(endpoint)
        is_disabled = env.flag("OTEL_SDK_DISABLED", default=False)
    except ValueError as error:
        yield failed("settings", str(error), fix="Correct it: tap.init() raises this error.")
        for name in (*_OF_DELIVERY, "spool"):
            yield skipped(name, "the settings cannot be read")
        return
    if is_disabled:
        yield warning("settings", "the agent is switched off", fix="Unset OTEL_SDK_DISABLED.")
    elif not doubts:
        yield ok("settings", "the agent's variables are valid")

    if not settings.destinations:
        fix = "Unset OTEL_TRACES_EXPORTER and OTEL_LOGS_EXPORTER."
        yield warning("endpoint", "both exporters are none, so nothing is sent", fix=fix)
    elif any(name in wanted for name in _OF_DELIVERY):
        yield from endpoint_checks.check(settings.destinations, timeout=timeout)
    if "spool" in wanted:
        yield spool.check(settings.spool_root, limit=settings.spool_bytes)


def _read(endpoint: str | None) -> Settings:
    arguments: dict[str, Any] = dict.fromkeys(inspect.signature(read_settings).parameters)
    arguments["endpoint"] = endpoint
    settings = read_settings(**arguments)
    env.flag("TENSORTAP_FAULTHANDLER", default=True)
    _redaction.read_patterns(None)
    setup.activate(None)
    setup.deactivate()
    return settings
