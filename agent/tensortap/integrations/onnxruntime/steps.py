"""A run as a step of each watch, and its values as their probes."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tensortap._guard import guard
from tensortap.integrations.onnxruntime.plan import Plan
from tensortap.tensors.monitor import Monitor
from tensortap.tensors.step import Step
from tensortap.tensors.views import UnsupportedError


class Steps:
    """Opens a step for each watch whose user has not."""

    def __init__(
        self, plans: Mapping[Monitor, Plan], *, like: Mapping[Monitor, Step | None] | None = None
    ) -> None:
        """With `like`, all steps are new, and have the requests and rows of those."""
        self._plans, self._like = plans, like
        self._steps: dict[Monitor, Step] = {}
        self._own: list[Monitor] = []
        self.checked = False

    def __enter__(self) -> Self:
        with guard:
            for monitor in self._plans:
                step = monitor.current_step() if self._like is None else None
                if step is None:
                    step = _copy(self._like[monitor] if self._like else None)
                    monitor.begin(step)
                    self._own.append(monitor)
                self._steps[monitor] = step
                self.checked |= step.checked
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        for monitor in reversed(self._own):
            with guard:
                monitor.end(self._steps[monitor], failed=kind is not None)

    def probe(self, values: Mapping[str, Any]) -> None:
        """`values` are arrays or OrtValues, by name."""
        for monitor, step in self._steps.items():
            for point in self._plans[monitor].points if step.checked else ():
                if (array := _array(values.get(point.name))) is not None:
                    monitor.probe(step, point, array)


def _copy(step: Step | None) -> Step:
    if step is None:
        return Step()
    return Step(
        request_ids=step.request_ids,
        live_rows=step.live_rows,
        row_ends=step.row_ends,
        checked=step.checked,
    )


def _array(value: Any) -> Any:
    if value is None or isinstance(value, np.ndarray):
        return value
    if (device := value.device_name()) == "cpu":
        return value.numpy()
    # Copying it to the host would wait for the device, which bound outputs are there to avoid.
    UnsupportedError(f"cannot read an ONNX Runtime output on {device}").skip()
    return None
