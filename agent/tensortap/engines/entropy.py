"""Samples the entropy of requests' next tokens from an engine's logits, with no wait for a GPU."""

from collections.abc import Sequence
from typing import Any

from tensortap._base.host_copy import HostCopy
from tensortap._core.outputs import outputs
from tensortap._core.step import ModelKey

_EVERY = 8  # steps
_NEGLIGIBLE = -60  # as a log-probability. A masked token's -Inf would make a NaN.
# The most rows of one step, which bounds the time and the memory. Larger batches take turns.
_MAX_ROWS, _MAX_CPU_ROWS = 32, 8


class EntropySampler:
    """Samples one model's logits, on its thread, in the rank that speaks for the replica."""

    def __init__(self, model: ModelKey) -> None:
        self._model = model
        self._steps = self._next_row = 0

    def is_due(self) -> bool:
        """Call it once for each step that has logits, and `sample` if it says so."""
        self._steps += 1
        return self._steps % _EVERY == 1 and outputs.has_room()

    def sample(self, logits: Any, request_ids: Sequence[str | None]) -> None:
        """`logits` is [rows, vocabulary], before temperature and masks, and is not changed.

        Row i is that of `request_ids[i]`. None, as for a canary or an unfinished prefill, and rows
        beyond the ids are left out.
        """
        height = logits.shape[0]
        rows = min(len(request_ids), height)
        start = self._next_row if self._next_row < rows else 0
        stop = self._next_row = min(start + (_MAX_CPU_ROWS if logits.is_cpu else _MAX_ROWS), rows)
        if any(chosen := tuple(request_ids[start:stop])):
            some = logits if len(chosen) == height else logits[start:stop]
            outputs.add_entropies(self._model, chosen, HostCopy(entropy_of(some)))


def entropy_of(logits: Any) -> Any:
    """Of each row, in nats. NaN for a row from which no token can be drawn."""
    logs = logits.detach().float().log_softmax(-1).clamp_(min=_NEGLIGIBLE)
    return -logs.exp().mul_(logs).sum(-1)
