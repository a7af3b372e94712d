"""A relay's way to keep a batch: check that a collector would take it, and put it on the disk."""

import asyncio
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tensortap.delivery.batch import Batch
from tensortap_collector.analyze import logs
from tensortap_collector.batch import Signal
from tensortap_collector.otlp_services import Response, records_by_scope
from tensortap_collector.receive import shape
from tensortap_collector.receive.ids import remove_invalid_ids
from tensortap_collector.relay.outbox import Outbox


class Intake:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    async def keep(self, signal: Signal, payload: bytes) -> Response:
        request = await shape.decode(payload, signal.request_type, f"OTLP {signal}")
        groups = records_by_scope(signal, request)
        records, has_errors = sum(map(len, groups)), _has_errors(signal, groups)
        # Only for the answer. The bytes go on as they came, so that a repeat is still known.
        response = remove_invalid_ids(signal, request)
        if records:
            await self._outbox.put(signal.value, Batch(payload, records), is_urgent=has_errors)
        return response

    async def keep_goodbye(self, heartbeat: bytes) -> None:
        await self._outbox.put("heartbeat", Batch(heartbeat, 0), is_urgent=True)

    async def check(self) -> None:
        await asyncio.to_thread(self._outbox.check)


def _has_errors(signal: Signal, groups: list[Any]) -> bool:
    records = (record for group in groups for record in group)
    if signal is Signal.LOGS:
        return any(logs.severity_of(record) >= logs.ERROR for record in records)
    if signal is Signal.TRACES:
        return any(span.status.code == Status.STATUS_CODE_ERROR for span in records)
    return False
