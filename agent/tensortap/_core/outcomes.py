"""Counts each model's requests and how many of them failed, for heartbeats."""

from collections.abc import Iterable
from typing import NamedTuple

from tensortap._core.step import ModelKey
from tensortap_proto.fleet_pb2 import Model

_RECENT = 100  # requests
_MAX_MODELS = 64


class _Tally(NamedTuple):
    """One model's counts since the agent began."""

    ended: int = 0
    failed: int = 0
    recent: int = 0  # a bit for each of the latest requests, set if it failed


class Outcomes:
    """Counts of ended and failed requests, by model. One thread adds, and any may describe."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], _Tally] = {}
        self._only_model: tuple[str, str] | None = None

    def add(self, model: ModelKey | None, *, failed: bool, times: int = 1) -> None:
        """A request that ended before it reached a model counts for the worker's only one."""
        key = (model[0], model[1] or "") if model else self._only_model
        if key and times:
            if key not in self._tallies and len(self._tallies) >= _MAX_MODELS:
                del self._tallies[next(iter(self._tallies))]
            old = self._tallies.get(key, _Tally())
            recent = (old.recent << times | (failed << times) - failed) % 2**_RECENT
            self._tallies[key] = _Tally(old.ended + times, old.failed + failed * times, recent)

    def describe(self, models: Iterable[Model]) -> None:
        """`models` are all that the worker has."""
        listed = {(model.name, model.version): model for model in models}
        self._only_model = next(iter(listed)) if len(listed) == 1 else None
        for key, model in listed.items():
            if tally := self._tallies.get(key):
                counts = model.requests
                counts.ended, counts.failed = tally.ended, tally.failed
                counts.recent = min(tally.ended, _RECENT)
                counts.recent_failed = tally.recent.bit_count()
