"""Which checks are on, and why the others are not. Heartbeats carry them."""

from collections.abc import Iterable

from tensortap._base.redaction import redact
from tensortap._core.agent import beat_soon
from tensortap_proto.fleet_pb2 import Check
from tensortap_proto.wire import utf8

_MAX_REASON = 300

_noted: dict[str, Check] = {}  # by an engine's plugin


def check(name: str, state: Check.State = Check.ON, reason: str = "") -> Check:
    """Build a heartbeat's `Check`, with its reason redacted and cut short."""
    return Check(name=name, state=state, reason=utf8(redact(reason)[:_MAX_REASON]).decode())


def note(name: str, state: Check.State = Check.ON, reason: str = "") -> None:
    """Record a check of this process. The first reason why it is not on stays."""
    if name not in _noted or (_noted[name].state == Check.ON and state != Check.ON):
        _noted[name] = check(name, state, reason)
        beat_soon()


def with_noted(of_watches: Iterable[Check]) -> list[Check]:
    """The watches' checks and the noted ones. A noted check that is not on overrides a watch's."""
    noted, found = dict(_noted), []
    for own in of_watches:
        if (other := noted.pop(own.name, None)) and other.state != Check.ON:
            own.state, own.reason = other.state, other.reason
        found.append(own)
    return [*found, *noted.values()]


def forget() -> None:
    _noted.clear()
