"""Makes a plain call of a watched model one step."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from tensortap.tensors.monitor import Monitor
from tensortap.tensors.slots import MODEL
from tensortap.tensors.step import Step

# Compiled code can hold only constants, so it names its monitor by a key.
monitors: dict[str, Monitor] = {}


def enter(monitor: Monitor, module: str) -> None:
    step = monitor.open_step.get()
    if step and step.owner is not None and module in (step.owner, MODEL):
        # No hook runs when a KeyboardInterrupt, or an error in compiled code, leaves a call.
        monitor.end(step, failed=True)
        step = monitor.open_step.get()
    if step is None:
        monitor.begin(Step(owner=module))


def leave(
    monitor: Monitor, module: str, *, failed: bool = False, state: Iterable[Any] = ()
) -> None:
    """`state` is what the call took and gave."""
    step = monitor.open_step.get()
    if step and step.owner in (module, None):
        step.state = [
            weakref.ref(value)
            for value in state
            if type(value).__weakrefoffset__ and not isinstance(value, torch.Tensor)
        ]
        if step.owner == module:
            monitor.end(step, failed=failed)
