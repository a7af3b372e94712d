"""Samples where a watch's steps are, so that a slow replica's issue can show it.

Each tick looks at whichever step is open, so a step is sampled in proportion to its time. That
needs no notion of slow, which a replica that was always slow would lack.
"""

import traceback
from collections import Counter, deque
from collections.abc import Iterable
from itertools import islice
from types import FrameType
from typing import NamedTuple

from tensortap._base.clock import now_ns
from tensortap._base.frames import current_frames
from tensortap._base.redaction import redact
from tensortap._core.stalls import monitor
from tensortap._core.step import Step
from tensortap_proto.fleet_pb2 import StepTimes

_KEPT_NS = 20 * 10**9  # as long as the recent windows
_MAX_SAMPLES = 64
_MAX_STEPS = 4  # that one tick looks at
_SENT_STACKS = 3  # of steps, beside one of the GIL's holder
_MAX_FRAMES = 8
_MAX_FRAME_BYTES = 120
_WRAPPERS = frozenset({"_call_impl", "_wrapped_call_impl"})  # torch's, around every module


class _Sample(NamedTuple):
    time_ns: int
    frames: tuple[tuple[str, str, int], ...]  # each a function, its file and a line
    gil_holder: str = ""


class StepStacks:
    """The latest samples. They hold names and line numbers, and no frame or variable."""

    def __init__(self) -> None:
        self._of_steps: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._of_holders: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)

    def sample(self, steps: Iterable[Step]) -> None:
        running = [step for step in steps if step.thread and not (step.ended or step.warmup)]
        if not running:
            return
        stacks, now = current_frames(), now_ns()
        for step in running[:_MAX_STEPS]:
            if not step.ended and step.thread in stacks:
                self._of_steps.append(_Sample(now, _places(stacks[step.thread])))
        if (holder := monitor.gil.holder) and holder.ident in stacks:
            self._of_holders.append(_Sample(now, _places(stacks[holder.ident]), holder.name))

    def describe(self, times: StepTimes) -> None:
        since = now_ns() - _KEPT_NS
        of_steps, of_holders = (
            [one for one in samples.copy() if one.time_ns > since and one.frames]
            for samples in (self._of_steps, self._of_holders)
        )
        times.stack_samples = len(of_steps)
        for samples, most in ((of_steps, _SENT_STACKS), (of_holders, 1)):
            latest = {one.frames[0]: one for one in samples}
            for place, count in Counter(one.frames[0] for one in samples).most_common(most):
                _, frames, holder = latest[place]
                shown = [_shorten(f"{_tail(file)}:{line} in {name}") for name, file, line in frames]
                times.stacks.add(frames=shown, samples=count, gil_holder=_shorten(holder))


def _places(frame: FrameType) -> tuple[tuple[str, str, int], ...]:
    codes = ((each.f_code, line) for each, line in traceback.walk_stack(frame))
    wanted = (one for one in codes if one[0].co_name not in _WRAPPERS)
    return tuple((c.co_qualname, c.co_filename, line) for c, line in islice(wanted, _MAX_FRAMES))


def _tail(path: str) -> str:
    return "/".join(path.split("/")[-2:])


def _shorten(text: str) -> str:
    return redact(text).encode(errors="replace")[:_MAX_FRAME_BYTES].decode(errors="ignore")
