"""Everything that `init` is told, from its arguments and the environment, checked up front."""

import dataclasses
import functools
import math
import os
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

from tensortap._base import env
from tensortap._base.context import Sampler
from tensortap._delivery.buffer import Batching
from tensortap._delivery.destination import Destination, Signal, read_destination, read_timeout
from tensortap._delivery.encode import Limits
from tensortap._delivery.spool.directory import Root
from tensortap._delivery.spool.journal import DEFAULT_BYTES

_LONGEST = 1_000_000  # seconds; locks refuse much longer waits
_SMALLEST_SPOOL = 65536
_HEARTBEAT_TIMEOUT = 5.0
_SAMPLERS = [
    prefix + kind
    for prefix in ("", "parentbased_")
    for kind in ("always_on", "always_off", "traceidratio")
]


@dataclass(frozen=True, slots=True)
class SignalSettings:
    """Where spans or logs go, and how they are batched and cut."""

    destination: Destination | None  # None when this signal's exporter is "none"
    batching: Batching
    limits: Limits


@dataclass(frozen=True, slots=True)
class Settings:
    """The settings of one agent."""

    traces: SignalSettings
    logs: SignalSettings
    span_event_limits: Limits
    max_span_events: int
    sampler: Sampler
    slow_request: float  # seconds
    log_events: bool
    heartbeats: bool
    live_settings: bool
    stuck_step: float  # seconds; infinite for never
    stuck_step_floor: float  # seconds, before which no step is stuck for being unlike the others
    spool_root: Root | None  # None for no spool
    spool_bytes: int

    @property
    def destinations(self) -> list[Destination]:
        return [signal.destination for signal in (self.logs, self.traces) if signal.destination]

    @property
    def heartbeat_destinations(self) -> list[Destination]:
        """Where the Fleet service may be: beside each signal's receiver."""
        return list(dict.fromkeys(map(_heartbeats_beside, self.destinations)))


def read_settings(
    *,
    endpoint: str | None = None,
    in_memory: bool = False,
    max_buffered_events: int | None = None,
    batch_size: int | None = None,
    flush_interval: float | None = None,
    sample_ratio: float | None = None,
    slow_request: float | None = None,
    log_events: bool | None = None,
    heartbeats: bool | None = None,
    live_settings: bool | None = None,
    stuck_step: float | None = None,
    token: str | None = None,
    spool_dir: str | os.PathLike[str] | None = None,
    spool_bytes: int | None = None,
) -> Settings:
    """Raises ValueError, naming the argument or variable that is wrong."""
    batching = _batching("BSP", queue=32768, delay_ms=5000)
    batching = Batching(
        capacity=_count("max_buffered_events", max_buffered_events, batching.capacity),
        size=_count("batch_size", batch_size, batching.size),
        delay=_number("flush_interval", flush_interval, batching.delay, most=_LONGEST),
    )
    slow_ms = env.integer("TENSORTAP_SLOW_REQUEST", default=5000)
    stuck_ms = env.integer("TENSORTAP_STUCK_STEP", default=60_000)
    spool_root, spool_bytes = _spool_root(spool_dir), _spool_bytes(spool_bytes)
    return Settings(
        traces=SignalSettings(
            _nowhere("traces") if in_memory else _destination("traces", endpoint, token, "BSP"),
            batching,
            _limits("SPAN", "SPAN"),
        ),
        logs=SignalSettings(
            _nowhere("logs") if in_memory else _destination("logs", endpoint, token, "BLRP"),
            _batching("BLRP", queue=16384, delay_ms=1000),
            _limits("LOGRECORD", "LOGRECORD"),
        ),
        span_event_limits=_limits("EVENT", "SPAN"),
        max_span_events=env.integer("OTEL_SPAN_EVENT_COUNT_LIMIT", default=128),
        sampler=(
            _sampler()
            if sample_ratio is None
            else Sampler(_number("sample_ratio", sample_ratio, 1, most=1))
        ),
        slow_request=_number("slow_request", slow_request, slow_ms / 1000, most=math.inf),
        log_events=_flag("log_events", log_events, default=False),
        heartbeats=_flag("heartbeats", heartbeats, default=True) and not in_memory,
        live_settings=_flag("live_settings", live_settings, default=True),
        stuck_step=_number("stuck_step", stuck_step, stuck_ms / 1000, most=math.inf) or math.inf,
        stuck_step_floor=max(env.integer("TENSORTAP_STUCK_STEP_FLOOR", default=5000) / 1000, 1),
        spool_root=spool_root if spool_bytes and not in_memory else None,
        spool_bytes=spool_bytes,
    )


def _spool_root(given: object) -> Root:
    if given is None:
        if (variable := env.first("TENSORTAP_SPOOL_DIR")) is None:
            return Root.default()
        given = variable.value
    if not isinstance(given, str | os.PathLike) or not str(given) or "\0" in str(given):
        raise ValueError(f"spool_dir must be a path, not {given!r}")
    return Root(Path(os.path.expanduser(given)).absolute())


def _spool_bytes(given: object) -> int:
    name = "spool_bytes"
    if given is None:
        if (variable := env.first("TENSORTAP_SPOOL_BYTES")) is None:
            return DEFAULT_BYTES
        name, text = variable
        given = int(text) if text.isdecimal() and len(text) < 19 else text
    if isinstance(given, Integral) and not isinstance(given, bool):
        size = int(given)
        if size == 0 or _SMALLEST_SPOOL <= size < 2**63:
            return size
    raise ValueError(
        f"{name} must be 0, or a whole number from {_SMALLEST_SPOOL} up, not {given!r}"
    )


def _flag(name: str, given: object, *, default: bool) -> bool:
    if given is None:
        return env.flag(f"TENSORTAP_{name.upper()}", default=default)
    if not isinstance(given, bool):
        raise ValueError(f"{name} must be True or False, not {given!r}")
    return given


def _count(name: str, given: object, default: int) -> int:
    if given is None:
        return default
    if isinstance(given, bool) or not isinstance(given, Integral) or not 1 <= int(given) < 2**31:
        raise ValueError(f"{name} must be a whole number from 1 to {2**31 - 1}, not {given!r}")
    return int(given)


def _number(name: str, given: object, default: float, *, most: float) -> float:
    if given is None:
        return default
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= float(given) <= most:
        raise ValueError(f"{name} must be a number from 0 to {most}, not {given!r}")
    return float(given)


def _nowhere(signal: Signal) -> Destination:
    return Destination(signal, "grpc", "memory", 0)


def _destination(
    signal: Signal, endpoint: str | None, token: str | None, processor: str
) -> Destination | None:
    # Any other exporter named here is the business of the application's own SDK.
    exporter = env.first(f"OTEL_{signal.upper()}_EXPORTER")
    if exporter and exporter.value.lower() == "none":
        return None
    longest = read_timeout(f"OTEL_{processor}_EXPORT_TIMEOUT", default=0)
    return read_destination(signal, endpoint, token=token, longest=longest)


def _heartbeats_beside(destination: Destination) -> Destination:
    prefix, found, _ = destination.path.rpartition("/v1/")
    return dataclasses.replace(
        destination,
        signal="heartbeat",
        path=f"{prefix if found else ''}/v1/heartbeat",
        timeout=min(destination.timeout, _HEARTBEAT_TIMEOUT),
    )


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
    name = env.choice("OTEL_TRACES_SAMPLER", among=_SAMPLERS, default="parentbased_always_on")
    ratio = 0.0 if name.endswith("always_off") else 1.0
    if name.endswith("traceidratio"):
        parse = functools.partial(env.number, most=1)
        ratio = env.read("OTEL_TRACES_SAMPLER_ARG", parse=parse, default=ratio)
    return Sampler(ratio, parent_based=name.startswith("parentbased_"))
