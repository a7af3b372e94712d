"""Times, sizes and statistics, as people read them."""

from datetime import UTC, datetime

from rich.text import Text

from tensortap_collector.cli.api import Document
from tensortap_collector.cli.terminal import Cell, Column, text

UNKNOWN = "-"


def clock(time: str | None, *, timespec: str = "seconds") -> str:
    """An API time in the local zone. The date is left out when it is today's."""
    if time is None:
        return UNKNOWN
    local = datetime.fromisoformat(time).astimezone().replace(tzinfo=None)
    today = local.date() == datetime.now().date()
    return local.time().isoformat(timespec) if today else local.isoformat(" ", timespec)


def age(time: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(time)).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit} ago"
    return "now"


def duration(nanoseconds: int) -> str:
    for unit, length in (("s", 10**9), ("ms", 10**6)):
        if abs(nanoseconds) >= length:
            return f"{nanoseconds / length:,.2f} {unit}"
    return f"{nanoseconds / 1000:.1f} µs"


def size(count: int) -> str:
    for unit, length in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if count >= length:
            return f"{count / length:,.1f} {unit}"
    return f"{count / 1024:.1f} KiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | str | None) -> str:
    if value is None:
        return UNKNOWN
    return value if isinstance(value, str) else f"{value:.4g}"


STATISTICS_COLUMNS = [Column(title, "right") for title in ("MIN", "MAX", "MEAN", "L2NORM")]


def statistics(tensor: Document) -> list[Cell]:
    """The cells under STATISTICS_COLUMNS."""
    return [number(tensor.get(name)) for name in ("min", "max", "mean", "l2norm")]


def non_finite(*tensors: Document) -> Text:
    """Such as "3,072 NaN, 2 +Inf". Empty when every value is finite."""
    counts = {
        label: sum(tensor.get(name) or 0 for tensor in tensors)
        for name, label in (("nan", "NaN"), ("posinf", "+Inf"), ("neginf", "-Inf"))
    }
    return text(", ".join(f"{count:,} {label}" for label, count in counts.items() if count), "red")
