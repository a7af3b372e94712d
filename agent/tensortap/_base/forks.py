"""The agent's one fork hook.

Python runs fork hooks in the order of their registration, so a module imported after `init` would
be reset when the child's new threads already wait for its locks. Here every reset runs first, and
the child's agent starts last.
"""

import os
from collections.abc import Callable
from typing import TypeAlias

from tensortap._base.guard import guard, reset

Hook: TypeAlias = Callable[[], object]

_before: list[Hook] = []
_in_parent: list[Hook] = []
_resets: list[Hook] = [reset]
_starts: list[Hook] = []


def around_fork(*, before: Hook, in_parent: Hook, in_child: Hook) -> None:
    """Call `before` on the forking thread, and then one of the others on each side of the fork."""
    _resets.append(in_child)
    _in_parent.append(in_parent)
    _before.insert(0, before)


def reset_in_child(hook: Hook) -> None:
    """Call `hook` in a forked child while it has only one thread, to renew locks and caches."""
    _resets.append(hook)


def start_in_child(hook: Hook) -> None:
    """Call `hook` in a forked child after every reset. It may start threads."""
    _starts.append(hook)


def _run(*stages: list[Hook]) -> None:
    for hook in [hook for stage in stages for hook in stage]:
        with guard:
            hook()


os.register_at_fork(
    before=lambda: _run(_before),
    after_in_parent=lambda: _run(_in_parent),
    after_in_child=lambda: _run(_resets, _starts),
)
