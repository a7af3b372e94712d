"""Everything that `init` is told, from its arguments and the environment, checked up front."""

from dataclasses import dataclass

from tensortap import _environment as env
from tensortap.delivery.attributes import Limits
from tensortap.delivery.destination import Destination, Signal, read_destination
from tensortap.delivery.lane import Batching
from tensortap.logs.record import Severity
from tensortap.profiler.sampling import Sampler

_LEVELS = {severity.name.lower(): severity for severity in Severity}
_SAMPLERS = [
    prefix + kind
    for prefix in ("", "parentbased_")
    for kind in ("always_on", "always_off", "traceidratio")
]


@dataclass(frozen=True, slots=True)
class SignalSettings:
    destination: Destination | None  # None when this signal's exporter is "none"
    batching: Batching
    limits: Limits


@dataclass(frozen=True, slots=True)
class Settings:
    traces: SignalSettings
    logs: SignalSettings
    span_event_limits: Limits
    max_span_events: int
    sampler: Sampler
    log_level: Severity


def read_settings(*, endpoint: str | None, log_level: str | None) -> Settings:
    """Raises ValueError, naming the argument or variable that is wrong."""
    level = env.first("TENSORTAP_LOG_LEVEL")
    if log_level is not None:
        level = env.Setting("log_level", str(log_level))
    return Settings(
        traces=SignalSettings(
            _destination("traces", endpoint, "BSP"),
            _batching("BSP", queue=32768, delay_ms=5000),
            _limits("SPAN", "SPAN"),
        ),
        logs=SignalSettings(
            _destination("logs", endpoint, "BLRP"),
            _batching("BLRP", queue=16384, delay_ms=1000),
            _limits("LOGRECORD", "LOGRECORD"),
        ),
        span_event_limits=_limits("EVENT", "SPAN"),
        max_span_events=env.integer("OTEL_SPAN_EVENT_COUNT_LIMIT", default=128),
        sampler=_sampler(),
        log_level=_LEVELS[env.choice(level, _LEVELS, default="warning")],
    )


def _destination(signal: Signal, endpoint: str | None, processor: str) -> Destination | None:
    # Any other exporter named here is the business of the application's own SDK.
    exporter = env.first(f"OTEL_{signal.upper()}_EXPORTER")
    if exporter and exporter.value.lower() == "none":
        return None
    longest_ms = env.integer(f"OTEL_{processor}_EXPORT_TIMEOUT", default=0)
    return read_destination(signal, endpoint, longest_ms=longest_ms)


def _batching(processor: str, *, queue: int, delay_ms: int) -> Batching:
    return Batching(
        capacity=env.integer(f"OTEL_{processor}_MAX_QUEUE_SIZE", default=queue, minimum=1),
        size=env.integer(f"OTEL_{processor}_MAX_EXPORT_BATCH_SIZE", default=4096, minimum=1),
        delay=env.integer(f"OTEL_{processor}_SCHEDULE_DELAY", default=delay_ms) / 1000,
    )


def _limits(count_of: str, length_of: str) -> Limits:
    return Limits(
        count=env.integer(
            f"OTEL_{count_of}_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT", default=128
        ),
        length=env.integer(
            f"OTEL_{length_of}_ATTRIBUTE_VALUE_LENGTH_LIMIT",
            "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
            default=65536,
        ),
    )


def _sampler() -> Sampler:
    name = env.choice(env.first("OTEL_TRACES_SAMPLER"), _SAMPLERS, default="parentbased_always_on")
    ratio = 0.0 if name.endswith("always_off") else 1.0
    if name.endswith("traceidratio") and (argument := env.first("OTEL_TRACES_SAMPLER_ARG")):
        try:
            ratio = float(argument.value)
        except ValueError:
            ratio = -1
        if not 0 <= ratio <= 1:
            raise argument.invalid("a number from 0 to 1")
    return Sampler(ratio, parent_based=name.startswith("parentbased_"))
