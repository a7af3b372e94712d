"""Hooks the calls in which a rank waits for others, so that a step's `Waits` can measure them.

SGLang's and DTensor's collectives are not timed, nor are those that torch.compile has traced, so
vLLM on a CPU needs `--enforce-eager`. The process group must exist before the model is watched.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tensortap._base.compiling import is_compiling
from tensortap._base.guard import Guard
from tensortap._base.patch import Patches
from tensortap._core.step import innermost
from tensortap._core.waits import Waits

# Those in which every rank waits for every other, unlike a broadcast or a pipeline's send.
_METHODS = (
    "allreduce",
    "allgather",
    "_allgather_base",
    "reduce_scatter",
    "_reduce_scatter_base",
    "alltoall",
    "alltoall_base",
)
_guard = Guard("the timing of collectives", expected=(AttributeError, TypeError))


def _open_waits() -> Waits | None:
    if is_compiling():
        return None
    step = innermost.get()
    while step and not step.waits:
        step = step.outer
    # What a graph leaves to the host is too small a part of a step's collectives.
    return step.waits if step and not (step.ended or step.graph) else None


def timing(group: Sequence[int]) -> Callable[..., Any]:
    """Return an `around` for an engine's own collective among these ranks."""

    def around(earlier: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if waits := _open_waits():
            return waits.measure(group, functools.partial(earlier, *arguments, **keywords))
        return earlier(*arguments, **keywords)

    return around


class TorchCollectives:
    """The integration for `torch.distributed`, which hooks nothing until a rank watches a model.

    It wraps methods, since torch.compile knows `all_reduce` and its like by their identity.
    """

    name = "collectives"

    def __init__(self) -> None:
        self._patches = Patches()
        self._is_enabled = self._is_needed = False

    def install(self) -> None:
        self._is_enabled = True
        self._apply()

    def uninstall(self) -> None:
        self._is_enabled = False
        self._patches.remove()

    def follow(self) -> None:
        """Say that this process is a rank with a watched model."""
        self._is_needed = True
        self._apply()

    def _apply(self) -> None:
        if self._is_enabled and self._is_needed and not self._patches:
            with _guard:
                torch = sys.modules["torch.distributed"]
                self._patches.add(torch.Work, "wait", _wait)
                for name in _METHODS:
                    if hasattr(torch.ProcessGroup, name):
                        launch = functools.partial(_launch, _caller(name))
                        self._patches.add(torch.ProcessGroup, name, launch)


def _caller(name: str) -> Callable[..., Any]:
    """Return a function called `name` that calls the original method.

    pybind11 recognises a subclass's `super()` call by the caller's name, and otherwise recurses.
    """

    def call(self: Any, earlier: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        return earlier(self, *arguments, **keywords)

    call.__code__ = call.__code__.replace(co_name=name)
    return call


_call_wait = _caller("wait")
_launched: weakref.WeakSet[object] = weakref.WeakSet()  # the measured collectives' handles


def _launch(
    call: Callable[..., Any], earlier: Any, group: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    ranks: Sequence[int] = ()
    if waits := _open_waits():
        with _guard:
            known = sys.modules["torch.distributed"].distributed_c10d._world.pg_group_ranks
            ranks = tuple(known.get(group, ()))
    if waits is None or len(ranks) < 2:
        return call(group, earlier, arguments, keywords)
    work = waits.measure(ranks, functools.partial(call, group, earlier, arguments, keywords))
    if work is not None:
        with _guard:
            _launched.add(work)
    return work


def _wait(earlier: Any, work: Any, /, *arguments: Any, **keywords: Any) -> Any:
    call = functools.partial(_call_wait, work, earlier, arguments, keywords)
    if (waits := _open_waits()) and waits.group and work in _launched:
        return waits.measure(waits.group, call)
    return call()


torch_collectives = TorchCollectives()
