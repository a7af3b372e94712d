"""Resets a forked child's state before its agent starts."""

import os
from collections.abc import Callable

from tensortap._base.guard import guard

_resets: list[Callable[[], object]] = []


def reset_in_child(reset: Callable[[], object]) -> None:
    """Use this in place of `os.register_at_fork`, whose hooks run in the order of their imports.

    A module imported after `init` would be reset when the child's threads already wait for its
    locks.
    """
    _resets.append(reset)


def _reset_all() -> None:
    for reset in _resets:
        with guard:
            reset()


os.register_at_fork(after_in_child=_reset_all)
