"""The environment variables that the agent reads, for the reference and to catch misspelt ones."""

import difflib
import os
import re
from typing import NamedTuple

from tensortap_collector.cli.environment import missing_packages


class Variable(NamedTuple):
    """A variable, or several that do the same for different things."""

    names: str  # separated by spaces
    default: str = ""  # as the variable would be written
    meaning: str = ""  # beyond that of the argument
    argument: str = ""  # of `tap.init`, which beats it


_OTLP = "OTEL_EXPORTER_OTLP"

AGENT = (
    Variable("OTEL_SERVICE_NAME", argument="service"),
    Variable(f"{_OTLP}_ENDPOINT", "127.0.0.1:4317", argument="endpoint"),
    Variable("OTEL_RESOURCE_ATTRIBUTES", argument="resource"),
    Variable("TENSORTAP_LOG_LEVEL", "warning", argument="log_level"),
    Variable("OTEL_BSP_MAX_QUEUE_SIZE", "32768", argument="max_buffered_events"),
    Variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "4096", argument="batch_size"),
    Variable("OTEL_BSP_SCHEDULE_DELAY", "5000", argument="flush_interval"),
    Variable(
        "OTEL_TRACES_SAMPLER_ARG",
        "1",
        "The variable needs a `traceidratio` sampler.",
        "sample_ratio",
    ),
    Variable("TENSORTAP_SLOW_REQUEST", "5000", argument="slow_request"),
    Variable("TENSORTAP_LOG_EVENTS", "false", argument="log_events"),
    Variable("TENSORTAP_HEARTBEATS", "true", argument="heartbeats"),
    Variable("TENSORTAP_LIVE_SETTINGS", "true", argument="live_settings"),
    Variable("TENSORTAP_STUCK_STEP", "60000", argument="stuck_step"),
    Variable(
        "TENSORTAP_TOKEN TENSORTAP_TOKEN_FILE", "", "The file is read for each request.", "token"
    ),
    Variable("TENSORTAP_SPOOL_DIR", argument="spool_dir"),
    Variable("TENSORTAP_SPOOL_BYTES", "256000000", argument="spool_bytes"),
    Variable("TENSORTAP_REDACT", "", "The variable has one a line, and both apply.", "redact"),
    Variable("TENSORTAP_DISABLED_INTEGRATIONS", argument="disabled_integrations"),
    Variable(
        "TENSORTAP_STUCK_STEP_FLOOR", "5000", "The soonest that an unusually long step is stuck."
    ),
    Variable("TENSORTAP_LOG_SINKS", "collector", "Of `collector`, `console` and `logging`."),
    Variable(
        "TENSORTAP_CAPTURE_LOGGING",
        "true",
        "Send standard `logging` records; `all` includes those that handlers leave out.",
    ),
    Variable("TENSORTAP_FAULTHANDLER", "true", "Keep a crash's stack."),
    Variable("TENSORTAP_RUN_WATCH", "false", "As `tensortap run --watch`."),
    Variable("TENSORTAP_VLLM TENSORTAP_SGLANG", "0", "`1` or `layers` turns the plugin on."),
    Variable(
        "TENSORTAP_VLLM_CHECKSUMS TENSORTAP_SGLANG_CHECKSUMS", "1", "Check the engine's weights."
    ),
    Variable("TENSORTAP_CANARY", "1", "Run the engine's canary."),
    Variable("TENSORTAP_CANARY_SHARE", "0.0025", "The share of a worker's time for canaries."),
    Variable(
        "TENSORTAP_FAIL_REQUESTS", "0", "Have the engine fail requests whose output is not finite."
    ),
    Variable(
        "TENSORTAP_FAIL_HEALTH",
        "0",
        "Fail the engine's health check while its replica is at fault.",
    ),
    Variable(
        "TENSORTAP_HEALTH_DIR TENSORTAP_PARENT_REPLICA TENSORTAP_RANK_HOLDER"
        " TENSORTAP_RUN_WARNED TENSORTAP_VLLM_TRACES_ENDPOINT",
        meaning="Set by tensortap for its child processes.",
    ),
    Variable("OTEL_SDK_DISABLED", "false", "`init` starts nothing."),
    Variable("OTEL_TRACES_EXPORTER OTEL_LOGS_EXPORTER", "otlp", "`none` turns the signal off."),
    Variable(
        "OTEL_TRACES_SAMPLER",
        "parentbased_always_on",
        "Or `always_on`, `always_off`, `traceidratio`, `parentbased_always_off` or"
        " `parentbased_traceidratio`.",
    ),
    Variable(
        f"{_OTLP}_PROTOCOL",
        meaning="`grpc` or `http/protobuf`, which is the default for port 4318 or a path.",
    ),
    Variable(f"{_OTLP}_HEADERS", meaning="As `key=value,key=value`."),
    Variable(f"{_OTLP}_TIMEOUT", "10000", "For each attempt."),
    Variable(
        "OTEL_BSP_EXPORT_TIMEOUT OTEL_BLRP_EXPORT_TIMEOUT",
        meaning="A shorter timeout for spans, and for logs.",
    ),
    Variable(f"{_OTLP}_COMPRESSION", "none", "Or `gzip`."),
    Variable(
        f"{_OTLP}_INSECURE",
        meaning="No TLS for an endpoint without a scheme. Unless this is set, TLS is used with a"
        " certificate, or when a variable names an endpoint beyond loopback.",
    ),
    Variable(f"{_OTLP}_CERTIFICATE", meaning="PEM certificates to trust."),
    Variable(f"{_OTLP}_CLIENT_CERTIFICATE {_OTLP}_CLIENT_KEY", meaning="For mutual TLS."),
    Variable("OTEL_BLRP_MAX_QUEUE_SIZE", "16384", "How many log records may wait."),
    Variable("OTEL_BLRP_MAX_EXPORT_BATCH_SIZE", "4096", "How many go in a batch."),
    Variable("OTEL_BLRP_SCHEDULE_DELAY", "1000", "How long they wait for it."),
    Variable(
        "OTEL_ATTRIBUTE_COUNT_LIMIT OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
        " OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT OTEL_LOGRECORD_ATTRIBUTE_COUNT_LIMIT",
        "128",
        "Attributes of a record.",
    ),
    Variable(
        "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT"
        " OTEL_LOGRECORD_ATTRIBUTE_VALUE_LENGTH_LIMIT",
        "65536",
        "Characters of a value.",
    ),
    Variable("OTEL_SPAN_EVENT_COUNT_LIMIT", "128", "Events of a span."),
    Variable(
        "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS",
        meaning="The SDK's detectors to run, such as `process,os`.",
    ),
)

AGENT_NAMES = frozenset(name for each in AGENT for name in each.names.split())


_PREFIX = "TENSORTAP_"
_OF_AGENT = [name.removeprefix(_PREFIX) for name in AGENT_NAMES if name.startswith(_PREFIX)]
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
