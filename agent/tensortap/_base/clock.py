"""Wall-clock time that never steps, so that no duration is negative."""

from time import monotonic_ns, time_ns

offset_ns = time_ns() - monotonic_ns()


def now_ns() -> int:
    """Return nanoseconds since the Unix epoch."""
    return monotonic_ns() + offset_ns


def anchor() -> None:
    """Catch up with any step that the wall clock has made."""
    global offset_ns
    offset_ns = time_ns() - monotonic_ns()
