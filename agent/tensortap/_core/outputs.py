"""Takes finished answers and sampled entropies, and measures them on the agent's thread."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from tensortap._base.host_copy import HostCopy
from tensortap._core.answers import Answer
from tensortap._core.step import ModelKey

_MAX_WAITING = 4096


class OutputRecorder:
    def __init__(self) -> None:
        self._inbox: deque[tuple[Any, ...]] = deque(maxlen=_MAX_WAITING)

    def has_room(self) -> bool:
        return len(self._inbox) < _MAX_WAITING

    def add_answer(
        self, model: ModelKey | None, request_id: str, answer: Answer, finish_reason: str = ""
    ) -> None:
        self._inbox.append((model, request_id, len(answer.token_ids), finish_reason))

    def add_entropies(
        self, model: ModelKey, request_ids: Sequence[str | None], entropies: HostCopy
    ) -> None:
        self._inbox.append((model, request_ids, entropies))

    def add_drafts(
        self, model: ModelKey | None, request_id: str, *, drafted: int, accepted: int
    ) -> None:
        """Tokens of speculative decoding. Calls add up, and one process of a replica makes them."""
        self._inbox.append((model, request_id, drafted, accepted))


outputs = OutputRecorder()
