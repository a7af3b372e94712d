"""Shares torch's profiler with the program, which may start its own at any time.

Kineto, under torch.profiler, has one trace for the whole process and does not defend it: of two
profilers that overlap, even if one is only warming up, the second to stop crashes the process.

On a GPU it attaches CUPTI, which slows every launch until it is detached. Kineto does that as a
profiler stops, if TEARDOWN_CUPTI is 1. It reads the variable again to attach, so that stays set.
"""

import contextlib
import functools
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tensortap._base.forks import reset_in_child
from tensortap._base.guard import warn_once
from tensortap._base.patch import Patch

# Not torch.profiler.profile, its wrapper, which warns about schedules.
_Profile: Any = torch.autograd.profiler.profile

_TEARDOWN = "TEARDOWN_CUPTI"
_SAFE_TEARDOWN = (12, 6)  # With an older CUDA, it crashes a process that has CUDA graphs.
_TEARDOWN_TIME = 0.02  # for Kineto's thread to get ready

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
        self.can_detach = False  # whether it uses CUPTI, and may detach that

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
            self.can_detach = bool(device) and _allow_teardown()
            self.profiler = _Profile(use_kineto=True, use_device=device, record_shapes=shapes)
            _ours = self
            try:
                self.profiler.__enter__()
            except BaseException:
                _ours = None
                raise
        return True

    def stop(self, *, detach: bool) -> Any:
        """Return the stopped profiler, or None if another has taken its trace.

        Do not `detach` if a profiler is about to start: it would lose its kernels.
        """
        if not self.can_detach or os.environ.get(_TEARDOWN) != "1":
            return self._stop()
        if not detach:
            os.environ[_TEARDOWN] = "0"
            try:
                return self._stop()
            finally:
                os.environ[_TEARDOWN] = "1"
        profiler = self._stop()
        # CUPTI detaches within the next CUDA call, which must not be that of the next profile.
        time.sleep(_TEARDOWN_TIME)
        with contextlib.suppress(RuntimeError):  # The device has failed.
            torch.cuda.synchronize()
        return profiler

    def _stop(self) -> Any:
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


def _allow_teardown() -> bool:
    """Return whether Kineto will detach CUPTI, and warn if not. The program's own choice stands."""
    if not (cuda := torch.version.cuda):  # ROCm
        return False
    if tuple(map(int, cuda.split(".")[:2])) >= _SAFE_TEARDOWN:
        os.environ.setdefault(_TEARDOWN, "1")
    if (chosen := os.environ.get(_TEARDOWN)) != "1":
        why = f"CUDA {cuda} cannot safely detach it" if chosen is None else f"{_TEARDOWN}={chosen}"
        warn_once(
            "cupti",
            "tensortap is about to profile the GPU. CUPTI will stay attached, and may slow this"
            f" worker until it exits: {why}",
        )
    return chosen == "1"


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
