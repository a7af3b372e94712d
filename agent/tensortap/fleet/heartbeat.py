"""What a heartbeat says about this worker, and the thread that sends it."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError

from tensortap._base import clock
from tensortap._base.guard import counters, guard
from tensortap._base.redaction import redact
from tensortap._core import checks
from tensortap._core.models import registry
from tensortap._core.outcomes import Outcomes
from tensortap._core.outputs import outputs
from tensortap._core.step import ModelKey
from tensortap._delivery.destination import Destination
from tensortap._delivery.pipeline import Pipeline
from tensortap._delivery.spool.recovery import SpoolRecovery
from tensortap._delivery.transport import NetworkTransport
from tensortap.fleet.configuration import Configurations
from tensortap.fleet.gpu_health import Gpus
from tensortap.fleet.live_settings import LiveSettings
from tensortap_proto.fleet_pb2 import Check, Heartbeat, HeartbeatReply, Model, Setting
from tensortap_proto.otlp import Accepted, Refused
from tensortap_proto.wire import utf8

# Of the process, since a later `init` may take the same instance id.
_sequence = itertools.count(1)


class HeartbeatBuilder:
    """Builds heartbeats, and leaves out the parameters and settings that the collector has."""

    def __init__(
        self,
        pipeline: Pipeline,
        recovery: SpoolRecovery | None,
        gpus: Gpus,
        live: LiveSettings,
        outcomes: Outcomes,
        describe_hang: Callable[[Heartbeat], None],
    ) -> None:
        self._describe_hang = describe_hang
        self._recovery, self._outcomes = recovery, outcomes
        self.acknowledged = False  # whether any heartbeat has been
        self._pipeline, self._gpus, self._live = pipeline, gpus, live
        self._started = clock.now_ns() // 1000
        self._earlier_steps = registry.closed_steps  # under another agent, or in a fork's parent
        self._sent: set[int] = set()  # the digests whose parameters or settings the collector has
        self._configurations = Configurations()

    def heartbeat(self, *, goodbye: bool) -> Heartbeat:
        models, spool = self._models(), self._pipeline.spool
        steps = registry.steps() - self._earlier_steps
        if goodbye and not models and steps:
            models = [_named(key, count) for key, count in registry.last_served().items()]
        _add_outputs(models)
        self._outcomes.describe(models)
        heartbeat = Heartbeat(
            resource=self._pipeline.resource,
            sequence=next(_sequence),
            started_unix_micro=self._started,
            goodbye=goodbye,
            steps=steps,
            models=models,
            counters=counters(),
            dropped=self._pipeline.lost + (self._recovery.lost if self._recovery else 0),
            spool_bytes=spool.used if spool else 0,
            gpus=self._gpus.latest(),
            settings=self._live.ids(),
            checks=checks.with_noted(_checks_of_watches()),
        )
        with guard:
            self._configurations.describe(heartbeat, sent=self._sent)
        with guard:
            self._describe_hang(heartbeat)
        return heartbeat

    def acknowledge(self, heartbeat: Heartbeat, *, wanted: Collection[int]) -> bool:
        """Return whether the collector wants parameters or settings that were left out."""
        self.acknowledged = True
        weights = [model.weights for model in heartbeat.models if model.HasField("weights")]
        configurations = [heartbeat.configuration, *(one.configuration for one in heartbeat.models)]
        listed = {each.digest for each in weights if each.parameters}
        listed |= {each.digest for each in configurations if each.settings}
        named = {each.digest for each in weights} | {each.digest for each in configurations}
        left_out = named & self._sent - listed
        self._sent = (listed | left_out).difference(wanted)
        return not left_out.isdisjoint(wanted)

    def _models(self) -> list[Model]:
        models, watches = [], registry.watches()
        for watch in watches:
            model = _named(watch.model)
            with guard:
                watch.describe(model, sent=self._sent)
            models.append(model)
        described = {watch.model for watch in watches}
        loaded = ((model.name, model.version) for model in registry.models())
        return models + [_named(key) for key in loaded if key not in described]


def _add_outputs(models: list[Model]) -> None:
    """An engine's front end has answers and no watch."""
    for key, numbers in outputs.describe().items():
        new = _named(key)
        same = (one for one in models if (one.name, one.version) == (new.name, new.version))
        if (model := next(same, new)) is new:
            models.append(new)
        model.outputs.CopyFrom(numbers)


def _checks_of_watches() -> Iterator[Check]:
    for watch in registry.watches():
        with guard:
            for check in watch.checks():
                check.model = _named(watch.model).name
                yield check
    for key, check in outputs.checks().items():
        check.model = _named(key).name
        yield check


def _named(key: ModelKey, steps: int = 0) -> Model:
    name, version = (utf8(redact(part or "")).decode() for part in key)
    return Model(name=name, version=version, steps=steps)


_USUAL_INTERVAL = 10.0  # until a reply says otherwise
_SHORTEST, _LONGEST = 0.05, 3600.0
_ASKED_GAP = 0.5  # between heartbeats that were asked for
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 4.0  # After an outage, a collector waits only 5 s more.
_ABSENT_INTERVAL = 300.0  # The receiver may yet be replaced by one that has the service.
_GOODBYE_TIME, _DOUBTFUL_GOODBYE_TIME = 1.0, 0.25


class Heartbeats:
    """The thread that sends heartbeats, to the first of `destinations` with the Fleet service.

    None is sent until `is_worker` returns True or `wanted` is set, which asks for one at once.
    """

    def __init__(
        self,
        destinations: Iterable[Destination],
        builder: HeartbeatBuilder,
        *,
        is_worker: Callable[[], bool],
        on_settings: Callable[[Sequence[Setting]], None],
        before_sending: Callable[[Heartbeat], None],
    ) -> None:
        self.wanted = threading.Event()
        self.began = threading.Event()
        self.compares_ranks = False  # the collector has said so
        self.taken_hang = 0  # the latest that such a collector has acknowledged
        self._tried = threading.Event()
        self._builder, self._is_worker, self._on_settings = builder, is_worker, on_settings
        self._transports = list(map(NetworkTransport, destinations))
        self._before_sending = before_sending
        self._has_left = False
        self._interval, self._backoff = _USUAL_INTERVAL, _FIRST_BACKOFF
        self._absent = self.is_failing = False
        self._jitter = random.Random()
        self._thread = threading.Thread(target=self._run, name="tensortap-heartbeat", daemon=True)
        self._leaving = threading.Event()
        self._stopped = False

    def start(self) -> None:
        self._thread.start()

    def leave(self, deadline: float) -> None:
        """Say goodbye, if that can be done by `deadline`."""
        self._leaving.set()
        self.wanted.set()
        patience = _DOUBTFUL_GOODBYE_TIME if self.is_failing else _GOODBYE_TIME
        self._thread.join(max(min(deadline - time.monotonic(), patience), 0))

    def stop(self, deadline: float) -> None:
        self._leaving.set()
        self._stopped = True
        for transport in self._transports:
            transport.close()
        self.wanted.set()
        self._thread.join(max(deadline - time.monotonic(), 0))

    def may_reach_collector(self, deadline: float) -> bool:
        """False once the receiver is known to be another. Waits for the first attempt's answer."""
        if not self._tried.is_set() and (self.began.is_set() or self._is_worker()):
            self._tried.wait(max(deadline - time.monotonic(), 0))
        return not self._absent

    def unsent_goodbye(self) -> bytes | None:
        """After `stop`, return the goodbye that a collector may still be waiting for."""
        if self._has_left or self._absent or not self.began.is_set():
            return None
        return self._builder.heartbeat(goodbye=True).SerializeToString()

    def _run(self) -> None:
        while not (self._is_worker() or self.wanted.wait(_ASKED_GAP)):
            pass
        if not self._leaving.is_set() or self._is_worker():
            self.began.set()
            while not self._leaving.is_set():
                self.wanted.clear()
                self._rest(self._attempt(goodbye=False))
            if not self._absent:
                self._attempt(goodbye=True)
        for transport in self._transports:
            transport.disconnect()

    def _rest(self, seconds: float) -> None:
        # To ask changes nothing while nobody answers.
        gap = seconds if self._absent or self.is_failing else min(seconds, _ASKED_GAP)
        if not self._leaving.wait(gap):
            self.wanted.wait(seconds - gap)

    def _attempt(self, *, goodbye: bool) -> float:
        """Return the seconds until the next."""
        if self._stopped:
            return 0
        seconds = self._interval
        with guard:
            seconds = self._beat(goodbye)
        self._tried.set()
        return seconds * self._jitter.uniform(0.9, 1)  # Workers that began together drift apart.

    def _beat(self, goodbye: bool) -> float:
        heartbeat = self._builder.heartbeat(goodbye=goodbye)
        payload = heartbeat.SerializeToString()
        if not goodbye:
            self._before_sending(heartbeat)
        for transport in tuple(self._transports):
            outcome = transport.send(payload)
            if isinstance(outcome, Accepted) and (reply := read_reply(outcome.body)) is not None:
                self._absent, self.is_failing, self._backoff = False, False, _FIRST_BACKOFF
                self._has_left = goodbye
                self._prefer(transport)
                if not goodbye:
                    self.compares_ranks = reply.compares_ranks
                    self.taken_hang = heartbeat.hang.noticed_unix_micro * reply.compares_ranks
                if self._builder.acknowledge(heartbeat, wanted=reply.wanted_digests):
                    self.wanted.set()
                if not goodbye:
                    self._on_settings(reply.settings)
                seconds = reply.interval_millis / 1000 or _USUAL_INTERVAL
                self._interval = min(max(seconds, _SHORTEST), _LONGEST)
                return self._interval
            # A proxy may answer "not found" while a collector that has answered before restarts.
            unknown = isinstance(outcome, Accepted) or (
                isinstance(outcome, Refused) and outcome.unknown_method
            )
            if self._builder.acknowledged or not unknown:
                backoff, self._backoff = self._backoff, min(2 * self._backoff, _LONGEST_BACKOFF)
                self._absent, self.is_failing = False, True
                self._transports = [*self._transports[1:], self._transports[0]]
                return min(backoff, self._interval)
            transport.disconnect()
        self._absent = True
        return _ABSENT_INTERVAL

    def _prefer(self, transport: NetworkTransport) -> None:
        others, self._transports = self._transports, [transport]
        for other in others:
            if other is not transport:
                other.disconnect()


def read_reply(body: bytes) -> HeartbeatReply | None:
    try:
        return HeartbeatReply.FromString(body)
    except DecodeError:  # Some servers answer any path with a page.
        return None
