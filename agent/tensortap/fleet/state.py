"""What a heartbeat says about this worker."""

import itertools
from collections.abc import Collection, Iterator

from tensortap._guard import counters, guard
from tensortap._redaction import redact
from tensortap.delivery.pipeline import Pipeline
from tensortap.delivery.spool.adoption import Adopter
from tensortap.delivery.wire import utf8
from tensortap.fleet import checks, watched
from tensortap.fleet.gpus import Gpus
from tensortap.fleet.live import LiveSettings
from tensortap.models.model import Key
from tensortap.models.registry import registry
from tensortap.profiler import clock
from tensortap_proto.fleet_pb2 import Check, Heartbeat, Model

# Of the process, since a later `init` may take the same instance id.
_sequence = itertools.count(1)


class State:
    def __init__(
        self, pipeline: Pipeline, adopter: Adopter | None, gpus: Gpus, live: LiveSettings
    ) -> None:
        self._adopter = adopter
        self.acknowledged = False  # whether any heartbeat has been
        self._pipeline, self._gpus, self._live = pipeline, gpus, live
        self._started = clock.now_ns() // 1000
        self._earlier_steps = watched.closed_steps  # under another agent, or in a fork's parent
        self._sent: set[int] = set()  # the digests whose parameters the collector has

    def heartbeat(self, *, goodbye: bool) -> Heartbeat:
        models, spool = self._models(), self._pipeline.spool
        steps = watched.closed_steps - self._earlier_steps + sum(model.steps for model in models)
        if goodbye and not models and steps:
            models = [_named(key, count) for key, count in tuple(watched.closed.items())]
        return Heartbeat(
            resource=self._pipeline.resource,
            sequence=next(_sequence),
            started_unix_micro=self._started,
            goodbye=goodbye,
            steps=steps,
            models=models,
            counters=counters(),
            dropped=self._pipeline.lost + (self._adopter.lost if self._adopter else 0),
            spool_bytes=spool.used if spool else 0,
            gpus=self._gpus.latest(),
            settings=self._live.ids(),
            checks=checks.with_noted(_checks_of_watches()),
        )

    def acknowledge(self, heartbeat: Heartbeat, *, wanted: Collection[int]) -> bool:
        """Return whether the collector wants parameters that this heartbeat left out."""
        self.acknowledged = True
        weights = [model.weights for model in heartbeat.models if model.HasField("weights")]
        listed = {each.digest for each in weights if each.parameters}
        left_out = {each.digest for each in weights} & self._sent - listed
        self._sent = (listed | left_out).difference(wanted)
        return not left_out.isdisjoint(wanted)

    def _models(self) -> list[Model]:
        models, watches = [], watched.current()
        for watch in watches:
            model = _named(watch.model)
            with guard:
                watch.describe(model, sent=self._sent)
            models.append(model)
        described = {watch.model for watch in watches}
        loaded = ((model.name, model.version) for model in registry.models())
        return models + [_named(key) for key in loaded if key not in described]


def _checks_of_watches() -> Iterator[Check]:
    for watch in watched.current():
        with guard:
            for check in watch.checks():
                check.model = _named(watch.model).name
                yield check


def _named(key: Key, steps: int = 0) -> Model:
    name, version = (utf8(redact(part or "")).decode() for part in key)
    return Model(name=name, version=version, steps=steps)
