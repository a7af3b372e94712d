"""A collector's way to keep a batch: decode it, analyze it, and store it."""

import time
from collections.abc import Sequence

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import CollectorRegistry, Counter

from tensortap_collector.analyze import analyze
from tensortap_collector.analyze.user_rules import Rule
from tensortap_collector.batch import Batch, Signal
from tensortap_collector.otlp_services import SERVICES, Response
from tensortap_collector.receive.ids import clear_invalid_log_ids, remove_spans_with_invalid_ids
from tensortap_collector.receive.refusal import Full, Malformed, TooLarge, Unavailable
from tensortap_collector.store import BatchTooLarge, Store, StoreError, StoreFull

_VALID_IDS = "a trace id is 16 bytes and a span id 8, not all zero"


class Ingest:
    def __init__(
        self, store: Store, registry: CollectorRegistry, *, rules: Sequence[Rule] = ()
    ) -> None:
        self._store = store
        self._rules = rules
        self._items = Counter(
            "tensortap_receive_items",
            "Spans, log records and data points in accepted requests.",
            ["signal", "outcome"],
            registry=registry,
        )

    async def keep(self, signal: Signal, payload: bytes) -> Response:
        try:
            batch = Batch.decode(signal, payload)
        except DecodeError as error:
            raise Malformed(f"not OTLP {signal}: {error}") from None
        response = SERVICES[signal].response_type()
        request, rejected, cleared = batch.request, 0, 0
        if isinstance(request, ExportTraceServiceRequest):
            rejected = remove_spans_with_invalid_ids(request)
        elif isinstance(request, ExportLogsServiceRequest):
            cleared = clear_invalid_log_ids(request)
        if rejected or cleared:
            # The only case in which the stored bytes are not the ones received.
            batch = Batch(signal, request.SerializeToString(), request)
            setattr(response.partial_success, SERVICES[signal].rejected_field, rejected)
            action = "rejected spans" if rejected else "cleared log records' ids"
            response.partial_success.error_message = f"{action} because {_VALID_IDS}"

        await self._add(batch)
        if rejected:
            self._items.labels(signal, "rejected").inc(rejected)
        return response

    async def check(self) -> None:
        if not await self._store.ready():
            raise Unavailable("Redis is away, or takes no writes")

    async def _add(self, batch: Batch) -> None:
        facts = analyze(batch, time.time_ns(), self._rules)
        try:
            is_new = await self._store.add(batch, facts)
        except BatchTooLarge as error:
            raise TooLarge(str(error)) from None
        except StoreFull as error:
            raise Full(str(error)) from None
        except StoreError as error:
            raise Unavailable(str(error)) from None
        self._items.labels(batch.signal, "stored" if is_new else "repeated").inc(facts.items)
