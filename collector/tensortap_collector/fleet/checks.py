"""Runs the fleet's detectors in the collector that holds the lease, and records their findings."""

import asyncio
import functools
import json
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_ERROR
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_collector.analyze.replicas import (
    Outlier,
    Replica,
    differing_weights,
    disputed_digests,
    diverging_layers,
)
from tensortap_collector.fleet import silence
from tensortap_collector.fleet.silence import Cut
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.receive.admission import Keeper, Refusal
from tensortap_collector.store import Store, StoreError
from tensortap_collector.store.fleet_patrol import CheckIn
from tensortap_collector.store.heartbeats import Beat, Pulse, State
from tensortap_proto import attributes as names

_SCOPE = "tensortap.patrol"
_NAMED_WORKERS = 10

_Attributes = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True, slots=True)
class Report:
    key: str  # equal for the same finding, in any round and at any collector
    payload: bytes  # an OTLP logs request


def vanished(beat: Beat, now: int) -> Report:
    pulse, heartbeat = beat.pulse, beat.heartbeat
    where = f" on {beat.worker.host}" if beat.worker.host else ""
    evidence = [
        f"{pulse.worker}{where} has sent no heartbeat for {(now - pulse.seen) / 1000:.0f} s."
        f" It had run {heartbeat.steps:,} steps."
    ]
    if pulse.relay:
        evidence.append(f"It was heard through the relay {pulse.relay}.")
    for gpu in heartbeat.gpus:
        if gpu.xids:
            evidence.append(f"{gpu.uuid} had reported Xid {gpu.xids[-1].code}.")
    attributes: dict[str, str | Sequence[str]] = {
        names.ISSUE_KIND: "vanished",
        names.FINGERPRINT: ["vanished"],
    }
    if len(heartbeat.models) == 1:
        attributes[names.MODEL_NAME] = heartbeat.models[0].name
        attributes[names.MODEL_VERSION] = heartbeat.models[0].version
    resource = Resource.FromString(heartbeat.resource)
    title = "Worker vanished without a goodbye"
    return Report(
        json.dumps(["vanished", pulse.member.decode(), pulse.seen]),
        _request(resource, now, title, " ".join(evidence), attributes),
    )


def cut_off(cut: Cut, now: int) -> Report:
    """The route is the culprit, so the record is its own and none of its workers'."""
    kind, name = cut.route
    workers = sorted(pulse.worker for pulse in cut.pulses)
    listed = ", ".join(workers[:_NAMED_WORKERS]) + (", …" if workers[_NAMED_WORKERS:] else ".")
    evidence = f"All {len(workers):,} workers of the {kind} {name} are silent: {listed}"
    owner = {names.SERVICE_NAME: f"tensortap-{kind}", names.SERVICE_INSTANCE_ID: name}
    attributes = {names.ISSUE_KIND: "vanished", names.FINGERPRINT: ["unreachable"]}
    title = f"All the workers of a {kind} went silent together"
    return Report(
        json.dumps(["unreachable", kind, name, max(pulse.seen for pulse in cut.pulses)]),
        _request(Resource(attributes=_pairs(owner)), now, title, evidence, attributes),
    )


def outlier_key(outlier: Outlier, pulse: Pulse) -> str:
    return json.dumps([*outlier.fingerprint, outlier.replica.model.version, pulse.member.decode()])


def outlying(outlier: Outlier, beat: Beat, now: int) -> Report:
    attributes: _Attributes = {
        names.ISSUE_KIND: outlier.kind,
        names.FINGERPRINT: outlier.fingerprint,
        names.ISSUE_TENSOR: outlier.tensor,
        names.MODEL_NAME: outlier.replica.model.name,
        names.MODEL_VERSION: outlier.replica.model.version,
    }
    resource = Resource.FromString(beat.heartbeat.resource)
    return Report(
        outlier_key(outlier, beat.pulse),
        _request(resource, now, outlier.title, outlier.evidence, attributes),
    )


def _request(
    resource: Resource, now: int, title: str, evidence: str, attributes: _Attributes
) -> bytes:
    request = ExportLogsServiceRequest()
    scope = request.resource_logs.add(resource=resource).scope_logs.add()
    scope.scope.name = _SCOPE
    scope.log_records.add(
        time_unix_nano=now * 10**6,
        observed_time_unix_nano=now * 10**6,
        severity_number=SEVERITY_NUMBER_ERROR,
        severity_text="ERROR",
        body=_value(f"{title}\n{evidence}"),
        attributes=_pairs(attributes),
    )
    return request.SerializeToString()


def _pairs(attributes: _Attributes) -> list[KeyValue]:
    return [KeyValue(key=key, value=_value(value)) for key, value in attributes.items() if value]


def _value(value: str | Sequence[str]) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=value)
    return AnyValue(array_value=ArrayValue(values=map(_value, value)))


log = logging.getLogger(__name__)

_ROUNDS_PER_HEARTBEAT = 5
_SHORTEST_PAUSE = 0.1
_REST = 4  # times what a round took, so that a large fleet leaves the collector time to receive
_COMPARISON_REST = 50  # times what it took, but at most until every worker has been heard again
_RENEW_SECONDS = 60  # how often Redis is told that an outlier still differs


class Patrol:
    def __init__(
        self,
        store: Store,
        keeper: Keeper,
        *,
        collector: str,
        interval_seconds: float,
        misses: Callable[[], int],
    ) -> None:
        """`misses` counts the heartbeats that this collector has had to turn away."""
        self._store = store
        self._fleet = store.fleet
        self._send = functools.partial(keeper.keep, Signal.LOGS)
        self._collector = collector
        self._pause = max(interval_seconds / _ROUNDS_PER_HEARTBEAT, _SHORTEST_PAUSE)
        self._lapse = round(interval_seconds * 1000) + 1000
        self._interval = interval_seconds
        self._comparison_due = -math.inf
        self._misses = misses
        self._misses_told = -1  # a start is a disturbance too, however quick
        self._renewed: dict[str, float] = {}

    async def announce(self) -> None:
        """Call it before serving, or the first workers would seem to predate an outage."""
        await self._try(self._check_in)

    async def keep_checking_in(self) -> None:
        """Apart from the rounds, so that a long one does not look like an outage."""
        while True:
            await asyncio.sleep(self._pause)
            await self.announce()

    async def keep_patrolling(self) -> None:
        failing = False
        while True:
            started = time.monotonic()
            compare = started >= self._comparison_due
            problem = await self._try(functools.partial(self.round, compare=compare))
            if problem and not failing:
                trace = None if isinstance(problem, StoreError | Refusal) else problem
                log.warning("Cannot patrol the fleet: %s", problem, exc_info=trace)
            failing = problem is not None
            rest = 0 if failing else _REST * (time.monotonic() - started)
            await asyncio.sleep(max(self._pause, min(rest, self._lapse / 1000)))

    async def round(self, *, compare: bool = True) -> None:
        """Safe to repeat, and to run beside another collector's when a lease has run out."""
        check_in = await self._check_in()
        if check_in is None or not check_in.leads:
            return
        await self._fleet.trim()
        await self._look_for_silence(check_in)
        if compare:
            started = time.monotonic()
            await self._compare_replicas(check_in.now)
            took = time.monotonic() - started
            self._comparison_due = started + min(_COMPARISON_REST * took, self._interval)

    async def _check_in(self) -> CheckIn | None:
        # With any shard away, some heartbeats cannot be stored, and that must count as an outage.
        if not await self._store.ready():
            return None
        misses = self._misses()
        check_in = await self._fleet.patrol.check_in(
            self._collector, lapse=self._lapse, disturbed=misses != self._misses_told
        )
        self._misses_told = misses
        return check_in

    async def _look_for_silence(self, check_in: CheckIn) -> None:
        beats, now = self._fleet.beats, check_in.now
        verdicts = silence.judge(
            await beats.pulses(),
            now=now,
            watching_since=check_in.up_since[self._collector],
            up_since=check_in.up_since,
        )
        # The state changes last, so that a crash in between leaves the finding to be made again.
        for cut in verdicts.cuts:
            await self._report(cut_off(cut, now))
            for pulse in cut.pulses:
                await beats.mark(pulse, State.UNREACHABLE)
        for beat in await beats.details(verdicts.vanished):
            await self._report(vanished(beat, now))
            await beats.mark(beat.pulse, State.VANISHED)

    async def _compare_replicas(self, now: int) -> None:
        live = await self._fleet.beats.live(layers=True)
        replicas = [Replica(beat.worker, model) for beat in live for model in beat.heartbeat.models]
        if not replicas:
            return
        digests = await asyncio.to_thread(disputed_digests, replicas)
        parameters = await self._fleet.parameters.read(digests)

        def compare() -> list[Outlier]:
            return differing_weights(replicas, parameters) + diverging_layers(replicas)

        pulses = {(beat.worker.service, beat.worker.id): beat.pulse for beat in live}
        renewed = {}
        for outlier in await asyncio.to_thread(compare):
            pulse = pulses[outlier.replica.worker.service, outlier.replica.worker.id]
            key = outlier_key(outlier, pulse)
            renewed[key] = self._renewed.get(key, -math.inf)
            if time.monotonic() - renewed[key] > _RENEW_SECONDS:
                for beat in await self._fleet.beats.details([pulse]):
                    await self._report(outlying(outlier, beat, now))
                renewed[key] = time.monotonic()
        self._renewed = renewed

    async def _report(self, report: Report) -> None:
        await self._fleet.patrol.report_once(report.key, report.payload, self._send)

    async def _try(self, work: Callable[[], Awaitable[object]]) -> Exception | None:
        try:
            await work()
        except Exception as error:  # noqa: BLE001
            # Any at all: a heartbeat that broke the patrol would stop each collector in turn.
            return error
        return None
