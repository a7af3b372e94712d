"""Which checks are on, and why the others are not. Heartbeats carry them."""

from collections.abc import Iterable

from tensortap._base.redaction import redact
from tensortap._core.agent import beat_soon
from tensortap_proto.fleet_pb2 import Check
from tensortap_proto.wire import utf8

_MAX_REASON = 300

# What an engine's plugin knows. It beats what a watch says under the same name.
_noted: dict[str, Check] = {}


def check(name: str, state: Check.State = Check.ON, reason: str = "") -> Check:
    return Check(name=name, state=state, reason=utf8(redact(reason)[:_MAX_REASON]).decode())


def note(name: str, state: Check.State = Check.ON, reason: str = "") -> None:
    """Record a check of this process. The first reason why it is not on stays."""
    if name not in _noted or _noted[name].state == Check.ON != state:
        _noted[name] = check(name, state, reason)
        beat_soon()


def with_noted(of_watches: Iterable[Check]) -> list[Check]:
    noted, found = dict(_noted), []
    for own in of_watches:
        if (other := noted.pop(own.name, None)) and other.state != Check.ON:
            own.state, own.reason = other.state, other.reason
        found.append(own)
    return [*found, *noted.values()]


def forget() -> None:
    _noted.clear()
