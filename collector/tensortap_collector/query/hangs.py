"""Reads a replica's hang, and the ranks that are to blame, from its workers' heartbeats.

Times are in milliseconds.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensortap_collector.analyze.hangs import Rank, judge
from tensortap_collector.analyze.replicas import part_of, runs_model
from tensortap_collector.store.heartbeats import State, StoredHeartbeat
from tensortap_proto.fleet_pb2 import Position

SLACK = 2000  # of a heartbeat that is due
JUST_ENDED = 30_000  # Workers keep an ended hang far longer, so all that had it still do.
_GRACE = 1000  # for the heartbeats of the other ranks, which are sent before or with the hang's
_COMPILING_PATIENCE = 600_000
_GIL_STACK = 7000  # by when a rank that holds the GIL has sent its stack, if it can


class Current(NamedTuple):
    """The verdict on a hang that goes on."""

    culprits: list[StoredHeartbeat]  # empty if none is blamed
    ranks: list[StoredHeartbeat]  # all that take part
    text: str
    stack: str


def current(members: Iterable[StoredHeartbeat], now: int) -> Current | None:
    """None if no step of the replica is stuck, or if it is too early to say."""
    own = ranks_among(members)
    hung = latest_hang(own, now)
    if not any(is_open(one) and one.header.state is State.LIVE for one in hung):
        return None
    if len(own) > 1 and now - min(map(noticed, hung)) < _GRACE:
        return None
    ranks = dict(_ranks(own, hung, now))
    if _is_too_early(ranks, min(map(began, hung)), now):
        return None
    culprits, text = judge(list(ranks))
    stack = _stack(culprits or [one for one in ranks if one.is_stuck], list(ranks))
    return Current([ranks[one] for one in culprits], list(ranks.values()), text, stack)


def ranks_among(members: Iterable[StoredHeartbeat]) -> list[StoredHeartbeat]:
    """Only the latest of each, since a replica's name can outlast a restart.

    An engine's process also says goodbye and starts a new agent when it learns its role.
    """
    ordered = sorted(members, key=lambda one: one.header.started)
    latest = {one.worker.id: one for one in ordered}
    found = {
        part_of(one.worker) if one.worker.rank else one.worker.id: one
        for one in ordered
        if one is latest[one.worker.id]
        if (runs_model(one.worker) and (one.worker.role or one.header.state is not State.LEFT))
        or one.heartbeat.HasField("hang")
    }
    return sorted(found.values(), key=lambda one: (len(one.worker.rank), one.worker.rank))


def latest_hang(ranks: Sequence[StoredHeartbeat], now: int) -> list[StoredHeartbeat]:
    """The ranks that have found a step stuck in it, the first to notice first."""
    had = [one for one in ranks if one.heartbeat.HasField("hang")]
    latest = max(had, key=lambda one: ended(one, now), default=None)
    hung = [one for one in had if latest and ended(one, now) >= began(latest)]
    return sorted(hung, key=lambda one: one.heartbeat.hang.noticed_unix_micro)


def is_open(one: StoredHeartbeat) -> bool:
    return one.heartbeat.HasField("hang") and not one.heartbeat.hang.HasField("ended_age_millis")


def noticed(one: StoredHeartbeat) -> int:
    return one.header.seen - one.heartbeat.hang.age_millis


def began(one: StoredHeartbeat) -> int:
    return noticed(one) - one.heartbeat.hang.position.millis


def ended(one: StoredHeartbeat, now: int) -> int:
    if is_open(one):
        return now if one.header.state is State.LIVE else one.header.seen
    return one.header.seen - one.heartbeat.hang.ended_age_millis


def _ranks(
    members: Sequence[StoredHeartbeat], hung: Sequence[StoredHeartbeat], now: int
) -> Iterator[tuple[Rank, StoredHeartbeat]]:
    """Without those that take no part: they have left long before, or go on with their steps."""
    start = min(map(began, hung))
    steps = min(one.heartbeat.hang.position.steps for one in hung)
    for one in members:
        name, header, heartbeat = part_of(one.worker) or "the worker", one.header, one.heartbeat
        position, silence = heartbeat.standstill, now - header.seen
        heard = f"it was last heard {silence / 1000:.0f} s ago"
        if header.state is State.LEFT:
            if header.seen > start - JUST_ENDED:
                why = "has crashed" if heartbeat.crashed else "has left"
                yield Rank(name, position, absent=why), one
        elif one in hung and is_open(one):
            at = position if position.holds_gil else heartbeat.hang.position
            yield Rank(name, at, is_stuck=True), one
        elif header.seen > start + SLACK or (
            heartbeat.HasField("standstill")
            and (header.seen > start or position.steps >= steps)
            and silence < header.interval + SLACK
        ):
            if heartbeat.HasField("standstill"):
                yield Rank(name, position), one
        elif position.steps + 1 == steps and position.state == Position.BETWEEN_STEPS:
            why = f"is silent or has not begun the step: {heard}, between steps"
            yield Rank(name, position, absent=why), one
        elif header.state is State.LIVE or header.seen > start - JUST_ENDED:
            why = f"is silent: {heard}"
            yield Rank(name, Position(), absent=why), one


def _is_too_early(ranks: dict[Rank, StoredHeartbeat], start: int, now: int) -> bool:
    if now - start < _COMPILING_PATIENCE and any(
        one.position.compiling and not one.absent for one in ranks
    ):
        return True
    if any(
        at.holds_gil and not at.stack and at.millis + now - stored.header.seen < _GIL_STACK
        for at, stored in ((one.position, stored) for one, stored in ranks.items())
    ):
        return True
    # A GPU's rank waits on any line that needs a result.
    if any(one.may_wait or ranks[one].worker.gpu for one in ranks if one.is_stuck):
        return False
    # Nothing shows that the ranks depend on each other, so a quiet one may simply be at work.
    quiet = (ranks[one].header for one in ranks if one.absent)
    return any(one.state is State.LIVE and now - one.seen < one.interval + SLACK for one in quiet)


def _stack(first: Sequence[Rank], ranks: Sequence[Rank]) -> str:
    """The culprit's threads, and then the model's thread of one rank that waits."""
    shown = {first[0]: first[0].position.stack}
    for waiting in [one for one in ranks if one.is_stuck and one not in first][:1]:
        shown[waiting] = waiting.position.stack.partition("\nThread ")[0]
    if len(ranks) == 1:
        return shown[first[0]]
    headings = {
        one: f"{one.name.capitalize()}{', when it was last heard' if one.absent else ''}"
        if one in first
        else "A rank that waits"
        for one in shown
    }
    return "\n".join(f"{headings[one]}:\n{stack}" for one, stack in shown.items() if stack)
