import asyncio
import dataclasses
import itertools
import json

import pytest

from tensortap_collector.analyze.occurrences import fold
from tensortap_collector.store import StoreUnavailable
from tensortap_collector.store.appender import Appender
from tensortap_collector.store.shard import Shard
from tensortap_proto import attributes as names
from tests.support.batches import anomaly, batch, error, exception, facts_of, opened, span

pytestmark = pytest.mark.anyio

DESCRIBED = {names.EXCEPTION_TYPE: "ValueError", names.EXCEPTION_MESSAGE: "boom"}


@pytest.fixture
async def api(server):
    server.client.set("tensortap:format", json.dumps({"version": 1, "shards": 4}))
    async with opened(server.url) as store:
        yield store
        assert (await store.get("status"))["index_errors"] == 0


def keyed(key, form=b"", *, times=1, message="boom"):
    sent = batch(*(error(message) for _ in range(times)))
    facts = facts_of(sent)
    findings = (
        dataclasses.replace(finding, failure_key=key, failure_form=form)
        for finding in facts.issues[0].findings
    )
    return sent, dataclasses.replace(facts, issues=fold(findings))


async def counts(api):
    return [issue["count"] for issue in await api.all("issues")]


async def test_a_stock_sdks_log_and_exception_event_count_once_in_either_order(api):
    for trace, step in enumerate([1, -1] * 4, 1):
        failed = span(trace=trace, events=[exception()])
        described = DESCRIBED | {names.REQUEST_ID: f"r{trace}"}
        logged = error("failed", trace=trace, span_id=failed.span_id, attributes=described)
        for record in (failed, logged)[::step]:
            await api.send(record)
        assert len(await api.all("issues", request_id=f"r{trace}")) == 1
    assert await counts(api) == [8]


async def test_a_key_counts_as_often_as_its_most_frequent_form_in_any_order(api):
    forms = [(b"log", 2), (b"log", 1), (b"event", 2), (b"parent", 1)]
    for n, order in enumerate(itertools.permutations(forms), 1):
        for form, times in order:
            await api.store.add(*keyed(b"%d" % n, form, times=times))
        assert await counts(api) == [3 * n]


async def test_forms_that_arrive_at_once_count_once(api):
    forms = [keyed(b"%d" % (n % 10), times=2) for n in range(40)]
    await asyncio.gather(*(api.store.add(*form) for form in forms))
    assert await counts(api) == [10]


async def test_a_form_with_another_message_opens_no_second_issue(api):
    await api.store.add(*keyed(b"k"))
    await api.store.add(*keyed(b"k", message="the request failed"))
    assert await counts(api) == [1]


async def test_a_retry_after_a_crash_between_the_dedup_key_and_the_batch_counts_once(
    api, monkeypatch
):
    first, second, call = keyed(b"k", b"log"), keyed(b"k", b"event"), Shard.call

    async def crash_before_adding(shard, script, **arguments):
        if script == "add_batches":
            raise StoreUnavailable("gone")
        return await call(shard, script, **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Shard, "call", crash_before_adding)
        with pytest.raises(StoreUnavailable):
            await api.store.add(*first)
    await api.store.add(*second)
    assert await counts(api) == []
    assert [await api.store.add(*first) for _ in range(2)] == [True, False]
    assert await counts(api) == [1]


async def test_dedup_keys_stay_within_their_share_of_the_budget(server):
    async with opened(server.url, max_bytes=200_000) as api:
        for n in range(300):
            await api.store.add(*keyed(b"%d" % n))
        assert await counts(api) == [300]
    assert 0 < sum(map(server.client.hlen, server.client.scan_iter("*failures:*"))) < 80


@pytest.mark.parametrize(
    "make",
    [
        lambda n: span(trace=n, status={"code": 2, "message": "boom"}),
        lambda n: span(trace=n, events=[exception()]),
        lambda n: anomaly("h.3"),
        lambda n: error(),
        lambda n: error(trace=n),
        lambda n: error(trace=1),
    ],
    ids=["status", "event", "anomaly", "log", "traced log", "logs of one trace"],
)
@pytest.mark.parametrize("sdk", ["tensortap", "opentelemetry"])
async def test_errors_that_are_sent_again_in_other_batches_count_once(api, make, sdk):
    records, resource = [make(n) for n in range(1, 13)], {"telemetry.sdk.name": sdk}
    await asyncio.gather(*(api.send(*records[n:10], resource=resource) for n in (0, 5)))
    await api.send(*records[:5], resource=resource)
    assert await counts(api) == [10]
    await api.send(*records[8:], resource=resource)
    assert await counts(api) == [12]
    await api.send(*records, resource=resource, worker="another")
    assert await counts(api) == [24]


async def test_a_failed_parent_that_comes_again_alone_or_a_span_twice_adds_nothing(api):
    root = span("request", status={"code": 2, "message": "it went wrong"})
    child = span(parent=root, events=[exception()])
    await api.send(child, root, child)
    await api.send(root)
    assert await counts(api) == [1]


async def test_equal_records_count_within_a_batch_and_under_a_clock_of_whole_seconds(api):
    twin, coarse = error(), error("coarse")
    coarse.observed_time_unix_nano = 0
    for times in (3, 2):
        await api.send(*[twin] * times, *[coarse] * times)
    assert sorted(await counts(api)) == [3, 5]


@pytest.mark.parametrize("sizes", [(30, 20), (1, 49), (49, 1)])
async def test_a_storm_under_a_clock_of_milliseconds_counts_in_full_across_batches(api, sizes):
    storm, lone = error("storm"), error("lone")
    for record in (storm, lone):
        record.time_unix_nano += 7 * 10**6 - record.time_unix_nano % 10**9
        record.observed_time_unix_nano = record.time_unix_nano
    for size in sizes:
        await api.send(lone, *[storm] * size)
    assert sorted(await counts(api)) == [1, 50]


async def test_a_refused_batch_that_comes_again_in_pieces_counts_in_full(api, monkeypatch):
    async def refuse(*_):
        raise StoreUnavailable("gone")

    records = [error(trace=n) for n in range(4)]
    with monkeypatch.context() as patch:
        patch.setattr(Appender, "add", refuse)
        with pytest.raises(StoreUnavailable):
            await api.send(*records)
    for record in records:
        await api.send(record)
    assert await counts(api) == [4]
