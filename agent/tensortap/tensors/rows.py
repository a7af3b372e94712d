"""Decides whether the rows that a model's layers see are in the order of a step's requests."""

import functools
import re
import sys
from collections.abc import Sequence
from types import CodeType, FrameType

from tensortap._core.step import Step

_REORDERS = re.compile(
    r"(?<![a-z])(?<!higher_)(?:arg|lex|un|re|rand)?"
    r"(?:sort|shuffl|order(?!eddict)|perm(?![a-z])|permutation|flip|reversed|bucket_)",
    re.IGNORECASE,
)
_OPENERS = 4  # frames, since a context manager of the caller's may be what opens the step
# They only pass the call on. Their names are about hooks and caches.
_CONDUITS = ("torch.", "tensortap.")


def openers(frame: FrameType | None) -> list[FrameType]:
    """The frames that know the order of a step's requests: the one that opens it, and callers."""
    found: list[FrameType] = []
    while frame and len(found) < _OPENERS:
        found.append(frame)
        frame = frame.f_back
    return found


class RowOrder:
    """Looks at a step as it reaches its first layer, and marks one whose rows prove nothing."""

    def __init__(self) -> None:
        self._batch_first = False  # some step has shown that it is

    def check(self, step: Step, shape: Sequence[int]) -> None:
        frames, step.openers = step.openers, ()
        size = step.row_ends[-1] if step.row_ends else len(step.request_ids)
        if len(shape) >= 3:
            # A sequence-first tensor has the batch second.
            second_fits = shape[1] in (shape[0], size, len(step.request_ids))
            self._batch_first |= shape[0] == size and not second_fits
            step.rows_known &= self._batch_first or not second_fits
        if step.rows_known and _may_have_reordered(frames):
            step.rows_known = False


def _may_have_reordered(openers: Sequence[FrameType]) -> bool:
    """Whether a function between the step's opening and here sorts, as `encode` methods do."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame not in openers:
        module = frame.f_globals.get("__name__", "")
        if _mentions_order(frame.f_code) and not str(module).startswith(_CONDUITS):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _mentions_order(code: CodeType) -> bool:
    return any(map(_REORDERS.search, (*code.co_names, *code.co_varnames, *code.co_cellvars)))
