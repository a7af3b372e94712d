"""Shares torch's profiler with the program, which may start its own at any time.

Kineto, under torch.profiler, has one trace for the whole process and does not defend it: of two
profilers that overlap, even if one is only warming up, the second to stop crashes the process.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tensortap._base.forks import reset_in_child
from tensortap._base.patch import Patch

# Not torch.profiler.profile, its wrapper, which warns about schedules.
_Profile: Any = torch.autograd.profiler.profile

_lock = threading.RLock()
_theirs: weakref.WeakSet[Any] = weakref.WeakSet()
_ours: "Turn | None" = None
_thread = threading.local()


class Turn:
    """Our use of the profiler. `give_way` is called by a thread that is about to start another."""

    def __init__(self, give_way: Callable[[], None]) -> None:
        self.give_way = give_way
        self.overtaken = False
        self.profiler: Any = None

    def start(self, *, shapes: bool) -> bool:
        """Start profiling this thread, unless a profiler is running."""
        global _ours
        if _ours:  # Without the lock, which is held while a capture waits for the GPU.
            return False
        with _lock:
            _follow_profilers()
            if _ours or _others_running():
                return False
            _clear_abandoned()
            if _is_thread_profiled():
                return False
            device = "cuda" if _uses_cuda() else None
            self.profiler = _Profile(use_kineto=True, use_device=device, record_shapes=shapes)
            _ours = self
            try:
                self.profiler.__enter__()
            except BaseException:
                _ours = None
                raise
        return True

    def stop(self) -> Any:
        """Return the stopped profiler, or None if another has taken its trace."""
        global _ours
        with _lock:
            _ours = None
            profiler, self.profiler = self.profiler, None
            if self.overtaken or not _is_thread_profiled():
                _mute_thread()
                _thread.abandoned = True
                if not _others_running():
                    _clear_abandoned()
                return None
            try:
                profiler.__exit__(None, None, None)
            except RuntimeError:
                # It waits for the GPU first, which fails after a device error. The host's events
                # then show what ran last.
                if not _is_thread_profiled():
                    raise
                profiler.use_device = None
                profiler.__exit__(None, None, None)
            return profiler


def builds_cuda_graph() -> bool:
    """Waiting for the GPU would then spoil the graph."""
    return _uses_cuda() and torch.cuda.is_current_stream_capturing()


def _uses_cuda() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call, unused-ignore]


def _is_thread_profiled() -> bool:
    return torch._C._autograd._profiler_enabled()


def _others_running() -> bool:
    return any(each.entered and each.kineto_results is None for each in _theirs)


def _mute_thread() -> None:
    """For a profiler that cannot be stopped safely: it must at least not grow."""
    if _is_thread_profiled():
        cpu = torch._C._profiler.ProfilerActivity.CPU
        torch._C._autograd._toggle_collection_dynamic(False, {cpu})


def _clear_abandoned() -> None:
    """Stop an overtaken profiler of this thread, by giving it a trace to stop."""
    if vars(_thread).pop("abandoned", False) and _is_thread_profiled():
        blank = _Profile(use_kineto=True)
        torch._C._autograd._prepare_profiler(blank.config(), blank.kineto_activities)
        torch._C._autograd._disable_profiler()
        torch.autograd.profiler._set_is_profiler_enabled(False)


@functools.cache
def _follow_profilers() -> None:
    def prepare_in_turn(prepare: Callable[[Any], Any], profiler: Any) -> Any:
        if not (_ours and _ours.profiler is profiler):
            with _lock:
                _theirs.add(profiler)
                profiler.entered, turn = True, _ours
            if turn:
                turn.give_way()
                with _lock:
                    turn.overtaken = True
        return prepare(profiler)

    Patch(_Profile, "_prepare_trace", prepare_in_turn).apply()
    # Nothing in torch tells of a profiler that is warming up, so look for those made until now.
    _theirs.update(
        each for each in gc.get_referrers(_Profile) if type(each) is _Profile and each.enabled
    )


def _leave_parents_turn() -> None:
    global _lock
    _lock = threading.RLock()
    if _ours:
        _mute_thread()  # A forked child may not call CUDA, which stopping does.


reset_in_child(_leave_parents_turn)
