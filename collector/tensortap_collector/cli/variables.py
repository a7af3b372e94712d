"""Names the TENSORTAP_* variables that nothing reads. Needs no extra."""

import difflib
import os
import re

from tensortap_collector.cli.extras import missing_packages

_PREFIX = "TENSORTAP_"
_OF_AGENT = (
    *("CAPTURE_LOGGING", "FAULTHANDLER", "HEARTBEATS", "LIVE_SETTINGS", "LOG_EVENTS", "LOG_LEVEL"),
    *("LOG_SINKS", "REDACT", "RUN_WARNED", "RUN_WATCH", "SLOW_REQUEST", "SPOOL_BYTES", "SPOOL_DIR"),
    *("STUCK_STEP", "TOKEN", "TOKEN_FILE", "VLLM", "VLLM_CHECKSUMS", "VLLM_TRACES_ENDPOINT"),
)
_OF_COMMANDS = ("URL", "CA_FILE", "CERT_FILE", "KEY_FILE")
# Kubernetes sets these in every pod for each Service whose name starts with tensortap.
_SERVICE_LINK = re.compile(r"(.*_)?(SERVICE_(HOST|PORT.*)|PORT(_[0-9]+_.*)?)")
_MISTAKEN = {
    "ENDPOINT": "OTEL_EXPORTER_OTLP_ENDPOINT",
    "SERVICE": "OTEL_SERVICE_NAME",
    "SERVICE_NAME": "OTEL_SERVICE_NAME",
}


def unknown_variables() -> list[str]:
    """A sentence for each. They are no error, since a newer version may share the environment."""
    has_servers = not missing_packages("collector")
    known = {*_OF_AGENT, *_OF_COMMANDS, *(_of_servers() if has_servers else ())}
    sentences = []
    for variable in sorted(os.environ):
        name = variable.removeprefix(_PREFIX)
        if name == variable or name in known or _SERVICE_LINK.fullmatch(name):
            continue
        near = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.75)
        if meant := _MISTAKEN.get(name) or (near and _PREFIX + near[0]):
            sentences.append(f"{variable} is not a setting; did you mean {meant}?")
        elif has_servers:
            sentences.append(f"{variable} is not a setting")
    return sentences


def _of_servers() -> list[str]:
    from tensortap_collector.relay.settings import RelaySettings
    from tensortap_collector.settings import Settings

    fields = {**Settings.model_fields, **RelaySettings.model_fields}
    secrets = [name for name, field in fields.items() if "SecretStr" in str(field.annotation)]
    return [name.upper() for name in (*fields, *(f"{name}_file" for name in secrets))]
