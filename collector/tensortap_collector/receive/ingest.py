"""Decodes a batch, redacts and analyzes it, and adds it to the store."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter

from tensortap_collector.analyze import TooManyErrors, analyze
from tensortap_collector.analyze.grouping import Rule
from tensortap_collector.otlp.batch import SERVICES, Batch, Response, Signal
from tensortap_collector.otlp.columns import has_plain_ids
from tensortap_collector.otlp.redaction import redacted
from tensortap_collector.receive import validate
from tensortap_collector.receive.admission import Full, TooLarge, Unavailable
from tensortap_collector.receive.earlier_issues import EarlierIssues
from tensortap_collector.receive.validate import remove_invalid_ids
from tensortap_collector.store import BatchTooLarge, Store, StoreError, StoreFull

T = TypeVar("T")

_ANALYZED_IN_PLACE = 512 << 10  # more, if all errors, would hold up heartbeats and probes
# Not the decoder's thread, where a batch would wait behind those that came after it.
_ANALYZER = ThreadPoolExecutor(1, thread_name_prefix="analyze")


class Ingest:
    """The collector's `Keeper`, which turns the store's errors into refusals."""

    def __init__(
        self, store: Store, registry: CollectorRegistry, *, rules: Sequence[Rule] = ()
    ) -> None:
        self._store = store
        self._rules = rules
        self._earlier = EarlierIssues(store)
        items = Counter(
            "tensortap_receive_items",
            "Spans, log records and data points: stored, repeated or rejected.",
            ["signal", "outcome"],
            registry=registry,
        )
        self._items = cache(items.labels)

    async def keep(self, signal: Signal, payload: bytes) -> Response:
        parse = partial(Batch.decode, signal)
        batch = await validate.decode_with(parse, payload, signal.request_type, f"OTLP {signal}")
        data = await _study(batch, redacted, batch.data, signal.request_type)
        if data is not batch.data:
            batch = Batch(signal, data)
        if signal is Signal.TRACES and await _study(batch, lambda: has_plain_ids(batch.columns)):
            await self._add(batch)
            return SERVICES[signal].response_type()
        response = remove_invalid_ids(signal, batch.request)
        if response.HasField("partial_success"):
            batch = Batch(signal, batch.request.SerializeToString(), batch.request)
        await self._add(batch)
        if rejected := getattr(response.partial_success, SERVICES[signal].rejected_field):
            self._items(signal, "rejected").inc(rejected)
        return response

    async def check(self) -> None:
        try:
            await self._store.check()
        except StoreError as error:
            raise Unavailable(str(error)) from None

    async def _add(self, batch: Batch) -> None:
        try:
            read = partial(analyze, batch, time.time_ns(), self._rules, self._earlier.causes)
            facts = await _study(batch, read)
            if await self._earlier.learn(facts):
                facts = await _study(batch, read)
            is_new = await self._store.add(batch, facts)
        except (BatchTooLarge, TooManyErrors) as error:
            raise TooLarge(str(error)) from None
        except StoreFull as error:
            raise Full(str(error)) from None
        except StoreError as error:
            raise Unavailable(str(error)) from None
        self._items(batch.signal, "stored" if is_new else "repeated").inc(facts.items)


async def _study(batch: Batch, work: Callable[..., T], *arguments: object) -> T:
    if len(batch.data) <= _ANALYZED_IN_PLACE:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_ANALYZER, work, *arguments)
