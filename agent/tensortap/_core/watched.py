"""What the fleet needs of a watched model, and the list of those in this process."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from tensortap._base.context import Parent
    from tensortap_proto import fleet_pb2


class OpenStep(NamedTuple):
    """A step that has begun, and whose records have not all arrived."""

    start_ns: int  # from `clock.now_ns`
    thread: int | None  # its `threading.get_ident`; None once only a device has yet to finish
    parent: Parent | None = None
    request_ids: tuple[str, ...] = ()


class StepObserver(Protocol):
    """Called on the model's thread, outside compiled code. Neither method raises."""

    def before_step(self) -> None: ...

    def after_step(self) -> None: ...


class Watched(Protocol):
    """The agent's own thread calls these, so none may reach a device or touch a module's hooks."""

    @property
    def model(self) -> tuple[str, str | None]:
        """Its name and version."""

    def describe(self, model: fleet_pb2.Model, *, sent: Container[int]) -> None:
        """Fill in all but the name and version. Leave out the parameters of a digest in `sent`."""

    @property
    def steps(self) -> int:
        """How many it has begun."""

    def checks(self) -> list[fleet_pb2.Check]:
        """New messages, without their model."""

    def open_steps(self) -> Iterable[OpenStep]:
        """Leave out warm-up steps, which may compile for any length of time."""

    def set_probe_depth(self, depth: str | None) -> None:
        """From the next step on, probe "blocks" or "leaves". None goes back to the watch's own."""

    def observe_steps(self, observer: StepObserver | None) -> None:
        """Call `observer` around each step from now on. It may itself call this, with None."""


_watched: list[Watched] = []
# The steps of the watches that have closed since one was last added, by model. A worker closes
# its watch on its way out, and its goodbye should still say what it served.
closed: dict[tuple[str, str | None], int] = {}
closed_steps = 0  # of all that have ever closed
# The running agent's heartbeat sets this to the event that wakes it.
wanted: threading.Event | None = None


def add(watched: Watched) -> None:
    if watched not in _watched:
        _watched.append(watched)
        closed.clear()
    beat_soon()


def remove(watched: Watched) -> None:
    global closed_steps
    if watched in _watched:
        closed[watched.model] = watched.steps
        closed_steps += watched.steps
        _watched.remove(watched)
        beat_soon()


def current() -> tuple[Watched, ...]:
    return tuple(_watched)


def beat_soon() -> None:
    """Ask for a heartbeat now, such as for a new digest. Requests close together share one."""
    if event := wanted:
        event.set()
