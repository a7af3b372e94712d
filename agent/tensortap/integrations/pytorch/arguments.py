"""Notices the arguments with which a sound model may give only zeros."""

from collections.abc import Iterable
from typing import Any

import torch

from tensortap._base.guard import reraise_interruption

_MOST_ARGUMENTS = 8
_MOST_VALUES = 2**16


class ZeroArguments:
    """Ids that are all padding, a mask that keeps nothing, or a scale of zero.

    An argument that has always been zero, as segment ids often are, explains nothing.
    """

    def __init__(self) -> None:
        self._have_had_values: set[object] = set()

    def found_in(self, arguments: Iterable[Any], keywords: dict[str, Any]) -> bool:
        found, first = False, True
        for key, value in (*enumerate(arguments), *keywords.items())[:_MOST_ARGUMENTS]:
            is_tensor = type(value) is torch.Tensor
            is_main, first = first and is_tensor, first and not is_tensor
            if is_main and key == 0 and value.is_floating_point():
                continue  # Its probe tells, on any device.
            zero = _is_zero(value)
            if zero is False:
                self._have_had_values.add(key)
            elif zero:
                found |= key in self._have_had_values or (is_main and not value.is_floating_point())
        return found


def _is_zero(value: Any) -> bool | None:
    """None if finding out would take long, or wait for a device."""
    if type(value) in (int, float):
        return not value
    if type(value) is torch.Tensor and value.is_cpu and value.numel() <= _MOST_VALUES:
        try:
            return not value.any()
        except RuntimeError as error:  # nested, or under vmap
            reraise_interruption(error)
    return None
