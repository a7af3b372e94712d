"""How figures, sizes, times and untrusted text are written, in the CLI and in the console.

It needs only the standard library, since `tensortap doctor` uses it without any extra.
"""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

UNKNOWN = "\N{EN DASH}"
ONLY_LOGS = "only logs"  # of a trace without spans
MEMORY_FIGURES = {
    "requested_bytes": "Asked for",
    "capacity_bytes": "GPU's capacity",
    "free_bytes": "Free",
    "allocated_bytes": "Allocated",
    "unused_bytes": "Reserved and unused",
    "resident_bytes": "Resident",
    "address_space_bytes": "Address space",
    "address_limit_bytes": "Address space's limit",
    "cgroup_used_bytes": "Cgroup's use",
    "cgroup_limit_bytes": "Cgroup's limit",
    "cgroup_oom_kills": "Cgroup's OOM kills",
}

_GPU_READING = {
    "utilization": {"utilization_percent": "{}%"},
    "throttled by": {"throttle_reasons": "{}"},
    "clocks": {
        "sm_clock_mhz": "SM {} MHz",
        "usual_mhz": "usually {} MHz",
        "memory_clock_mhz": "memory {} MHz",
    },
    "power": {"power_watts": "{} W", "power_limit_watts": "limit {} W"},
    "PCIe": {"pcie_generation": "gen {}", "pcie_width": "x{}", "pcie_replays": "{:,} replays"},
    "NVLink": {"nvlinks": "{} up", "nvlink_errors": "{:,} errors"},
}


def number(value: float | str | None) -> str:
    """Whole numbers in full, others to four digits. The API's "NaN" stays as it is."""
    if value is None or isinstance(value, str):
        return value or UNKNOWN
    if isinstance(value, int):
        return f"{value:,}"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{'-' * (value < 0)}Infinity"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}"


def rate(amount: float) -> str:
    """One that is above zero never reads as none."""
    if 0 < amount < 0.1:
        return "<0.1"
    return f"{amount:,.0f}" if amount >= 10 else f"{round(amount, 1):g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounded to none or to all."""
    if 0 < share < 0.01:
        return "<1%"
    return f"{min(round(share * 100), 100 if share >= 1 else 99)}%"


def answer_facts(answer: Mapping[str, Any] | None) -> Iterator[tuple[str, str, str]]:
    """Of a request's `answer` in the API: a label, a value and a detail for each known thing."""
    if answer is None:
        return
    if answer["shape"]:
        why = "not counted, because of what the client asked for" if answer["excused"] else ""
        yield "Answer", answer["shape"], why
    if period := answer["loop_period"]:
        yield "Loop", counted(answer["loop_tokens"], "token"), f"repeating every {period:,}"
    if samples := answer["entropy_samples"]:
        yield "Entropy", f"{answer['entropy']:.2f} nats", f"from {counted(samples, 'sample')}"
    if drafted := answer["drafted_tokens"]:
        yield "Acceptance", percent(answer["acceptance"]), f"of {counted(drafted, 'draft token')}"


def phase_totals(timeline: Mapping[str, Any]) -> list[tuple[str, float]]:
    """Of a request's `timeline` on a worker in the API: the seconds in each phase."""
    totals: dict[str, float] = {}
    for phase in timeline["phases"]:
        totals[phase["name"]] = totals.get(phase["name"], 0) + phase["seconds"]
    return list(totals.items())


def memory_facts(oom: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Of an occurrence's `out_of_memory` in the API: a label and a value for each known thing."""
    for name, label in MEMORY_FIGURES.items():
        if oom[name] is not None:
            yield label, size(oom[name]) if name.endswith("bytes") else number(oom[name])
    for one in oom["gpu_processes"]:
        own = " (this worker)" if one["own"] else ""
        yield f"Process {one['pid']} on the GPU", size(one["used_bytes"]) + own


def step_columns(steps: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Of an occurrence's `last_steps` in the API: by heading, the columns that say something."""
    columns: dict[str, list[str]] = {}
    for heading, name, write in _STEP_COLUMNS:
        values = [step[name] for step in steps]
        cells = [UNKNOWN if value in (None, []) else write(value) for value in values]
        if set(cells) != {UNKNOWN} and (name != "model" or len(set(cells)) > 1):
            columns[heading] = cells
    return columns


def short_version(name: str) -> str:
    """With each long hash, such as a commit's, cut to 12 digits."""
    return re.sub("([0-9a-f]{12})[0-9a-f]{20,}", r"\1", name)


def shell_argument(value: str) -> str:
    """As a command's last argument, which must not pass for an option."""
    return f"{'-- ' if value.startswith('-') else ''}{shlex.quote(value)}"


def size(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):,.1f} {unit}"
    return f"{count:.0f} B"


def moment(when: str | int) -> datetime:
    """Of a time of the API, or of Unix microseconds."""
    if isinstance(when, str):
        return datetime.fromisoformat(when)
    return datetime.fromtimestamp(when / 1e6, UTC)


def stamp(when: str | int) -> str:
    return f"{moment(when):%Y-%m-%d %H:%M:%S} UTC"


def clock(when: str | int) -> str:
    return f"{moment(when):%H:%M:%S.%f}"[:-3]


def duration(nanoseconds: int) -> str:
    """With fixed decimals, which line up in a column."""
    for unit, length in (("s", 10**9), ("ms", 10**6)):
        if abs(nanoseconds) >= length:
            return f"{nanoseconds / length:,.2f} {unit}"
    return f"{nanoseconds / 1000:.1f} µs"


def short_duration(nanoseconds: int) -> str:
    """To three digits."""
    for unit, length in (("s", 10**9), ("ms", 10**6), ("µs", 10**3)):
        if abs(amount := nanoseconds / length) >= 1:
            return f"{amount:,.0f} {unit}" if abs(amount) >= 100 else f"{amount:.3g} {unit}"
    return f"{nanoseconds} ns" if nanoseconds else "0"


def seconds(amount: float | None) -> str:
    return UNKNOWN if amount is None else short_duration(round(amount * 1e9))


def period(amount: float) -> str:
    """Of seconds, rounded down, such as "20 min"."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if amount >= 2 * length:
            return f"{amount // length:.0f} {unit}"
    return f"{amount // 1:.0f} s"


def age(when: str | int, *, short: bool = False) -> str:
    """Such as "5 min ago", or with `short` "5m ago"."""
    passed = (datetime.now(UTC) - moment(when)).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if passed >= length:
            return f"{passed // length:.0f}{unit[0] if short else ' ' + unit} ago"
    return "now" if short else "just now"


def gpu_reading(
    reading: Mapping[str, Any] | None, usual: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """The API's reading of a GPU, by topic. What is not known is empty."""
    known = dict(reading or {})
    known["usual_mhz"] = usual and usual["sm_clock_mhz"]
    if (reasons := known.get("throttle_reasons")) is not None:
        known["throttle_reasons"] = ", ".join(reasons).replace("_", " ") or "nothing"
    return {
        topic: ", ".join(
            form.format(known[name]) for name, form in forms.items() if known.get(name) is not None
        )
        for topic, forms in _GPU_READING.items()
    }


_STEP_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Began", "start", clock),
    ("State", "state", str),
    ("Took", "seconds", seconds),
    ("Model", "model", str),
    ("Phase", "phase", str),
    ("Shape", "shape", lambda shape: "x".join(map(str, shape))),
    ("Load", "load", number),
    ("Context", "context", number),
    ("Queued", "queued", number),
    ("KV use", "kv_cache_usage", percent),
    ("Host memory", "host_bytes", size),
    ("GPU memory", "gpu_bytes", size),
    ("Requests", "requests", number),
]


# C0 and C1 controls, line separators, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(value: object, *, lines: bool = False) -> str:
    """`value` with its control characters spelled out. `lines` keeps line breaks and tabs."""
    if lines:
        return "\n".join(printable(line.expandtabs()) for line in re.split("\r?\n", str(value)))
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value))
