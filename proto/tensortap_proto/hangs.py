"""The issue of a stuck step, which either its worker or the collector may report."""

from tensortap_proto.fleet_pb2 import Hang, Position
from tensortap_proto.issue_kinds import IssueKind

FAR_LONGER = 10  # times the usual time, before which no step is stuck for being unlike others
FEWEST_ALIKE = 3  # steps, to say what is usual


def fingerprint(model: str) -> tuple[str, str]:
    """Stored issues' ids come from this, so it never changes."""
    return IssueKind.STUCK.value, model


def title(hang: Hang) -> str:
    at = hang.position
    if at.state == Position.BETWEEN_STEPS:
        return (
            f"A worker of {at.model} is stuck: its GIL has been held for {at.millis / 1000:.0f} s"
        )
    what = "its GPU has not finished it" if at.state == Position.ON_DEVICE else "it has not ended"
    return f"A step of {at.model} is stuck: {what} after {at.millis / 1000:.0f} s"


def evidence(hang: Hang) -> list[str]:
    """In sentences."""
    usual = hang.usual_seconds
    took = f"{usual:.1f} s" if usual >= 1 else f"{usual * 1000:.3g} ms"
    return [f"Comparable steps take {took}."] if usual > 0 else []


def message(hang: Hang) -> str:
    held = ["It holds the GIL, so no other thread runs."] if hang.position.holds_gil else []
    return f"{title(hang)}\n{' '.join(evidence(hang) + held)}".rstrip()
