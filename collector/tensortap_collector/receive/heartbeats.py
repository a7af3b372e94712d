"""Stores a heartbeat, and answers with the worker's live settings."""

import asyncio
import functools
import heapq
import logging
import math
import time

from google.protobuf.message import DecodeError
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_collector.analyze.resource import MAX_KNOWN_BYTES, MAX_KNOWN_RESOURCES, origin_of
from tensortap_collector.analyze.values import clip
from tensortap_collector.otlp.redaction import read_redacted, redacted
from tensortap_collector.receive.admission import Full, Malformed, TooLarge, Unavailable
from tensortap_collector.receive.convoy import Convoy
from tensortap_collector.store import BatchTooLarge, Store, StoreError, StoreFull
from tensortap_collector.store.heartbeats import MAX_STATUS_BYTES, configurations_in
from tensortap_collector.store.live_settings import LiveSetting
from tensortap_proto.fleet_pb2 import Check, Configuration, Heartbeat, HeartbeatReply
from tensortap_proto.redaction import MARK, is_secret
from tensortap_proto.stored_pb2 import Worker
from tensortap_proto.xids import APPLICATION_XIDS

log = logging.getLogger(__name__)

_WARN_SECONDS = 600
_CONVOY_SECONDS = 0.05  # longer than for batches, since no sender has a backlog of heartbeats
_MAX_CHECKS = 96  # three for each of 32 watches
_MAX_CHECK_BYTES = 16 * 1024  # of them all, so that they leave room for the rest of a heartbeat
_MAX_STEP_TIMES_BYTES = 24 * 1024  # of one model, which is more than an agent sends
_MAX_CHECK_NAME = 64
_MAX_REASON = 300
_MAX_SETTINGS = 1000  # of one configuration
_MAX_SETTING = 120  # of a name, and of a value


class Heartbeats:
    """The collector's `Listener`. It redacts a heartbeat and bounds its parts before storing it."""

    def __init__(self, store: Store, *, collector: str, interval_seconds: float) -> None:
        self._fleet = store.fleet
        self._collector = collector
        self._interval = interval_seconds
        self._settings: list[LiveSetting] = []
        self._settings_read = -math.inf
        self._reading = asyncio.Lock()
        self._warned = -math.inf
        self._convoy = Convoy(_CONVOY_SECONDS)  # They have slots to spare, so it is never crowded.
        self.misses = 0  # heartbeats that were lost through no fault of their senders

    async def beat(self, heartbeat: Heartbeat) -> HeartbeatReply:
        async with self._convoy:
            return await self._beat(heartbeat)

    async def _beat(self, heartbeat: Heartbeat) -> HeartbeatReply:
        worker = _sender(heartbeat)
        data = heartbeat.SerializeToString()
        if (clean := redacted(data, Heartbeat)) is not data:
            heartbeat = Heartbeat.FromString(clean)
        heartbeat.relay = clip(heartbeat.relay)
        for model in heartbeat.models:  # as `analyze` reads them from batches
            model.name, model.version = clip(model.name), clip(model.version)
            model.step_kind = clip(model.step_kind)
            # To measure a message costs as much as to encode it.
            is_large = len(clean) > _MAX_STEP_TIMES_BYTES
            if is_large and model.step_times.ByteSize() > _MAX_STEP_TIMES_BYTES:
                model.ClearField("step_times")
            elif model.HasField("step_times"):
                gpus = ", ".join(sorted({gpu.model for gpu in heartbeat.gpus}))
                hardware = model.step_times.hardware or worker.gpu_model or gpus
                model.step_times.hardware = clip(hardware)
        hang = heartbeat.hang
        if hang.trace_id and (len(hang.trace_id), len(hang.span_id)) != (16, 8):
            hang.trace_id = hang.span_id = b""
        _bound_checks(heartbeat)
        for configuration in configurations_in(heartbeat):
            _bound_settings(configuration)
        for gpu in heartbeat.gpus:  # Whatever is stored marks the GPU as faulty.
            faults = [xid for xid in gpu.xids if xid.code not in APPLICATION_XIDS]
            gpu.ClearField("xids")
            gpu.xids.extend(faults)
        try:
            return await self._keep(worker, heartbeat)
        except BatchTooLarge as error:
            raise TooLarge(str(error)) from None
        except StoreFull as error:
            self._warn(f"A heartbeat was refused: {error}")
            raise Full(str(error)) from None
        except StoreError as error:
            self.missed()
            raise Unavailable(str(error)) from None

    def missed(self) -> None:
        self.misses += 1

    async def _keep(self, worker: Worker, heartbeat: Heartbeat) -> HeartbeatReply:
        interval = round(self._interval * 1000)
        reply = HeartbeatReply(interval_millis=interval, compares_ranks=True)
        if not await self._fleet.heartbeats.add(
            worker, heartbeat, interval=interval, collector=self._collector
        ):
            self._warn(
                f"The layers of worker {worker.id!r} are not compared with its replicas':"
                " there are too many, or retention_bytes is too small for this fleet"
            )
        for one in configurations_in(heartbeat):
            if await self._fleet.configurations.offer(one, trust_seconds=3 * self._interval):
                reply.wanted_digests.append(one.digest)
        if heartbeat.goodbye:
            return reply
        for weights in (model.weights for model in heartbeat.models if model.weights.digest):
            if await self._fleet.parameters.offer(weights, trust_seconds=3 * self._interval):
                reply.wanted_digests.append(weights.digest)

        await self._refresh_settings()
        age = round((time.monotonic() - self._settings_read) * 1000)
        models = {"", *(model.name for model in heartbeat.models)}
        for live in self._settings:
            if (
                live.service in ("", worker.service)
                and live.worker in ("", worker.id)
                and live.setting.model in models
                and live.setting.remaining_millis > age
            ):
                reply.settings.append(live.setting)
                reply.settings[-1].remaining_millis -= age
        return reply

    async def _refresh_settings(self) -> None:
        # Were they read for each heartbeat, the whole fleet would call on one shard.
        async with self._reading:
            if time.monotonic() - self._settings_read > self._interval / 20:
                self._settings = await self._fleet.settings.all()
                self._settings_read = time.monotonic()

    def _warn(self, message: str) -> None:
        if time.monotonic() - self._warned > _WARN_SECONDS:
            self._warned = time.monotonic()
            log.warning("%s", message)


def _bound_checks(heartbeat: Heartbeat) -> None:
    """Keep as many as fit, in their order. Those that are on or off are the first to go."""
    given, kept, room = heartbeat.checks, {}, _MAX_CHECK_BYTES
    # No text is longer than its check, and nearly always all of them are short.
    if len(given) <= _MAX_CHECKS and all(one.ByteSize() <= _MAX_CHECK_NAME for one in given):
        return
    chosen = (Check.ON, Check.OFF)
    for at in heapq.nsmallest(_MAX_CHECKS, range(len(given)), lambda at: given[at].state in chosen):
        one = given[at]
        check = Check(
            name=clip(one.name, _MAX_CHECK_NAME),
            model=clip(one.model),
            state=one.state,
            reason=clip(one.reason, _MAX_REASON),
        )
        if (room := room - check.ByteSize()) >= 0:
            kept[at] = check
    heartbeat.ClearField("checks")
    heartbeat.checks.extend(kept[at] for at in sorted(kept))


def _bound_settings(configuration: Configuration) -> None:
    if len(configuration.settings) > _MAX_SETTINGS:
        raise TooLarge(f"a configuration holds at most {_MAX_SETTINGS} settings")
    given = dict(configuration.settings)
    configuration.ClearField("settings")
    for name, value in given.items():
        shown = MARK if is_secret(name, value) else clip(value, _MAX_SETTING)
        configuration.settings[clip(name, _MAX_SETTING)] = shown


def _sender(heartbeat: Heartbeat) -> Worker:
    """Also redacts the heartbeat's resource."""
    given = heartbeat.resource
    if len(given) > MAX_STATUS_BYTES:  # before it is decoded to many times that
        raise TooLarge(f"a heartbeat's resource holds at most {MAX_STATUS_BYTES} bytes")
    read = _known_resource if len(given) <= MAX_KNOWN_BYTES else _read_resource
    heartbeat.resource, worker = read(given)
    return worker


def _read_resource(encoded: bytes) -> tuple[bytes, Worker]:
    try:
        resource = read_redacted(encoded, Resource)
    except DecodeError as error:
        raise Malformed(f"a heartbeat's resource is not OTLP: {error}") from None
    if not resource.attributes:
        raise Malformed("a heartbeat needs the worker's resource")
    return resource.SerializeToString(), origin_of(resource).worker


_known_resource = functools.lru_cache(MAX_KNOWN_RESOURCES)(_read_resource)
