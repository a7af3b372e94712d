"""A worker's part in an engine's canary. The plugin sends it, and says where in a batch it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tensortap.tensors.canary.history import sketching

if TYPE_CHECKING:
    from torch import Tensor

    from tensortap.tensors.canary.recording import Recording
    from tensortap.tensors.runner import StepRunner


class EngineCanary:
    """Follows one run at a time, through any number of steps. Recording waits for no GPU."""

    alone = False  # Its steps are the engine's, which says whether they count.

    def __init__(self, runner: Callable[[], StepRunner]) -> None:
        self._runner = runner
        self._recording: Recording | None = None
        self._earlier: list[Recording] = []  # whose copies may be on their way
        self._rows = (0, 0, 0)
        self._sums: dict[str, Tensor] = {}
        self._covered: dict[str, int] = {}  # by layer, the positions so far

    def begin(self, tokens: Sequence[int], *, text: int = 0, dtype: str | None = None) -> None:
        """`tokens` are the prompt and then those forced on decoding. The first `text` are text.

        `dtype` names arithmetic that is coarser than the layers' outputs, such as a KV cache's.
        """
        from tensortap.tensors.canary.recording import Recording

        self.abandon()
        self._recording = Recording(tokens, text)
        if dtype:
            self._recording.add_dtype(dtype)

    def rows(self, row: int, position: int, count: int) -> None:
        """Until the step ends, `count` rows from `row` on are the tokens from `position` on."""
        if self._recording:
            self._rows = row, position, count
            sketching.set(self)

    def step_ended(self) -> None:
        if sketching.get() is self:
            sketching.set(None)

    def logits(self, position: int, logits: Tensor) -> None:
        """Before masks and penalties: a row for each position from `position` on."""
        if self._recording:
            if not self._sums:  # They may have been widened, so the layers know better.
                self._recording.add_arithmetic(logits)
            self._recording.add_logits(position, logits)

    def log_probabilities(self, position: int, values: Iterable[float], *, vocabulary: int) -> None:
        """Of the tokens from `position` on, where the engine gives no logits."""
        if self._recording:
            self._recording.add_scores(position, values, vocabulary)

    def layers_are_finite(self) -> bool:
        """So far, by the last of them. This alone waits for the GPU."""
        return all(total.isfinite().all() for total in [*self._sums.values()][-1:])

    def end(self) -> None:
        if recording := self._recording:
            # A replayed graph calls no hook, so the layers may have seen only the prompt.
            rows = max(self._covered.values(), default=0)
            for name, total in self._sums.items():
                if rows and self._covered[name] == rows:
                    recording.sketches[name] = total / math.sqrt(rows)
            history = self._runner().canary
            history.add(recording.finish(rows))
            history.poll()
            self._earlier = [*self._earlier[-3:], recording]
        self.abandon()

    def abandon(self) -> None:
        self.step_ended()
        self._recording, self._sums, self._covered = None, {}, {}

    def given(self, runner: object, arguments: object) -> None:
        """The tokens are known already."""

    def layer(self, runner: object, name: str, tensors: list[Any]) -> None:
        from tensortap.tensors.canary.sketch import sketch_tokens

        row, position, count = self._rows
        if not (self._recording and tensors) or self._covered.get(name, 0) != position:
            return
        # A layer gives what it adds and the residual apart, and the next one sums them.
        parts = [one for one in tensors[:2] if one.shape == tensors[0].shape]
        if parts[0].dim() >= 3 and len(parts[0]) == 1 and parts[0].shape[1] >= row + count:
            parts = [one[0] for one in parts]
        if parts[0].dim() < 2 or len(parts[0]) < row + count:
            return
        first, *rest = (one.detach()[row : row + count].float() for one in parts)
        found = sketch_tokens(sum(rest, first), position)
        self._recording.add_arithmetic(tensors[0])
        self._sums[name] = self._sums[name] + found if name in self._sums else found
        self._covered[name] = position + count
