"""Decides whether the rows that a model's layers see are in the order of a step's requests.

A reordering is recognised by the names and slices in the calling code, so some go unseen. The step
should be opened after any, with its ids in the new order.
"""

import dis
import itertools
import re
import sys
from collections.abc import Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from tensortap._core.step import Step

_REORDERS = re.compile(
    r"(?<![a-z])(?<!higher_)(?:arg|lex|un|re|rand)?"
    r"(?:sort|shuffl|order(?!eddict)|perm(?![a-z])|permutation|flip|reversed|bucket_"
    r"|unique(?!\w)|dedup|groupby|nlargest|nsmallest|heappop|by_len|(?:long|short)est_first)",
    re.IGNORECASE,
)
# What the helpers of such a function are searched for. They are many, so only the plainest words.
_SORTS = re.compile(r"(arg|lex)?sort(ed)?|shuffle|randperm|permutation")
_MOST_REMEMBERED = 1024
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
        if not str(module).startswith(_CONDUITS) and _reorders(frame.f_code, frame.f_globals):
            return True
        frame = frame.f_back
    return False


_verdicts: dict[CodeType, bool] = {}


def _reorders(code: CodeType, namespace: dict[str, Any]) -> bool:
    if (verdict := _verdicts.get(code)) is None:
        if len(_verdicts) >= _MOST_REMEMBERED:
            _verdicts.clear()
        verdict = _verdicts[code] = (
            any(map(_REORDERS.search, (*code.co_names, *code.co_varnames, *code.co_cellvars)))
            or _slices_backwards(code)
            or _helper_sorts(code, namespace)
        )
    return verdict


def _slices_backwards(code: CodeType) -> bool:
    """Python 3.14 keeps `[::-1]` as a constant, and earlier versions build it."""
    return slice(None, None, -1) in code.co_consts or any(
        one.argval == -1 and following.opname == "BUILD_SLICE" and following.arg == 3
        for one, following in itertools.pairwise(dis.get_instructions(code))
    )


def _helper_sorts(code: CodeType, namespace: dict[str, Any]) -> bool:
    """A function that prepared the batch has returned by now, and is found only by its name."""
    owner = namespace.get(code.co_qualname.partition(".")[0])
    named: list[Any] = [namespace.get(name) for name in code.co_names]
    homes = [one for one in named if issubclass(type(one), ModuleType)]
    homes += owner.__mro__ if isinstance(owner, type) else ()
    named += [vars(home).get(name) for home in homes for name in code.co_names]
    helpers = [one.__func__ if type(one) in (staticmethod, classmethod) else one for one in named]
    return any(
        any(map(_SORTS.fullmatch, helper.__code__.co_names))
        for helper in helpers
        if type(helper) is FunctionType and not str(helper.__module__).startswith(_CONDUITS)
    )
