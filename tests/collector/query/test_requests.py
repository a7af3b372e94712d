import json
import time
import urllib.parse
import uuid

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tensortap_collector.analyze import requests as analysis
from tensortap_collector.store import requests as records
from tensortap_collector.store.heartbeats import State
from tensortap_proto import attributes as names
from tensortap_proto import request_ids
from tensortap_proto import request_records as wire
from tensortap_proto.fleet_pb2 import Heartbeat
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import (
    SECOND,
    anomaly,
    batch,
    bulky_span,
    error,
    exception,
    log,
    opened,
    request_row,
    request_summary,
    span,
    trace_id,
)

pytestmark = pytest.mark.anyio

NOW = time.time_ns() // SECOND * SECOND
FAILED = Status(code=Status.STATUS_CODE_ERROR)


@pytest.fixture(autouse=True)
def _now(monkeypatch):
    """Tests run minutes after they are collected, and what is that old is no longer recent."""
    monkeypatch.setitem(globals(), "NOW", time.time_ns() // SECOND * SECOND)


def path(request_id):
    return f"requests/{urllib.parse.quote(request_id, safe='')}"


async def listed(api, **filters):
    return [one["id"] for one in (await api.get("requests", **filters))["requests"]]


async def why_missing(api, request_id):
    response = await api.http.get(path(request_id))
    assert response.status_code == 404, response.text
    return response.json()["reason"]


async def test_a_requests_records_add_up_and_a_retry_counts_once(api):
    first = request_row("r1", NOW - 9 * SECOND, NOW - 5 * SECOND, sizes=[2, 2], flags=wire.RUNNING)
    usage = wire.Usage.of(0.25, 0.1, 12, 0, "stop", cached_tokens=8, preemptions=2)
    last = request_row("r1", NOW - 9 * SECOND, NOW, sizes=[8], trace=7, usage=usage, model="gpt2")
    await api.send(request_summary(first))
    found = await api.get("requests/r1")
    assert (found["outcome"], found["steps"]) == ("running", 2)
    assert await listed(api, outcome="running") == ["r1"]

    sent = batch(request_summary(last))
    assert [await api.add(sent), await api.add(sent)] == [True, False]
    await api.send(request_summary(last, request_row("other", NOW, NOW)))  # batched anew
    expected = {
        "outcome": "ok",
        "workers": ["w1"],
        "models": ["gpt2"],
        "steps": 3,
        "batch_size": {"mean": 4, "max": 8},
        "duration_seconds": 9,
        "queue_seconds": 0.25,
        "first_token_seconds": 0.1,
        "input_tokens": 12,
        "output_tokens": 0,
        "cached_tokens": 8,
        "preemptions": 2,
        "finish_reason": "stop",
        "trace_ids": [trace_id(7).hex()],
        "issues": [],
        "notes": [],
    }
    found = await api.get("requests/r1")
    assert {name: found[name] for name in expected} == expected
    assert await listed(api, outcome="running") == []


async def test_ranks_share_their_steps_and_replicas_add_theirs(api):
    for replica, start, sizes in (("a", NOW - 9 * SECOND, [1] * 5), ("b", NOW - SECOND, [1] * 2)):
        for rank in range(2):
            summary = request_summary(request_row("r1", start, start + SECOND, sizes=sizes))
            await api.send(summary, worker=f"{replica}{rank}", resource={names.RANK: rank})
    found = await api.get("requests/r1")
    assert (found["steps"], found["workers"]) == (7, ["a0", "a1", "b0", "b1"])
    assert [one["steps"] for one in found["by_worker"]] == [5, 5, 2, 2]


@pytest.mark.parametrize(
    "request_id", ["a/b/", "two words?&#%2F", "запрос-🙂", "a\nb\n", "x" * 900]
)
async def test_an_id_may_be_any_text(api, request_id):
    await api.send(span(attributes={names.REQUEST_ID: request_id}))
    assert (await api.get(path(request_id)))["workers"] == ["w1"]
    assert await why_missing(api, request_id + "2") == "unknown"


async def test_each_attribute_of_other_sdks_names_a_request_in_spans_and_logs(api):
    for number, name in enumerate(request_ids.ATTRIBUTES, 1):
        await api.send(span(), span(trace=number, attributes={name: [f"s{number}"]}))
        await api.send(log("unrelated"), log("found", attributes={name: f"l{number}"}))
        found = await api.get(f"requests/s{number}")
        assert (found["outcome"], found["trace_ids"]) == ("ok", [trace_id(number).hex()]), name
        found = await api.get(f"requests/l{number}")
        assert [one["message"] for one in found["logs"]] == ["found"], name
        assert (found["outcome"], found["duration_seconds"]) == ("unknown", None)


async def test_vllms_span_and_a_gateways_header_are_one_request(api):
    measured = {
        "gen_ai.request.id": "chatcmpl-mine",
        "gen_ai.usage.prompt_tokens": 7,
        "gen_ai.usage.output_tokens": 30,
        "gen_ai.latency.time_in_queue": 0.5,
        "gen_ai.response.finish_reasons": ["length"],
    }
    await api.send(span(attributes=measured), worker="engine")
    await api.send(span(attributes={"http.request.header.x-request-id": ["mine"]}), worker="proxy")
    for spelling in ("mine", "chatcmpl-mine"):
        found = await api.get(path(spelling))
        assert sorted(found["workers"]) == ["engine", "proxy"]
        assert [found[f"{kind}_tokens"] for kind in ("input", "output")] == [7, 30]
        assert (found["queue_seconds"], found["finish_reason"]) == (0.5, "length")
    assert len(await listed(api)) == 1
    assert await why_missing(api, "cmpl-mine") == "unknown"

    await api.send(span(trace=2, attributes={"gen_ai.request.id": "cmpl-0123456789abcdef-0"}))
    for spelling in ("cmpl-0123456789abcdef", "cmpl-0123456789abcdef-0"):
        assert (await api.get(path(spelling)))["outcome"] == "ok"


async def test_a_span_with_two_kinds_of_id_is_listed_once_and_found_by_both(api):
    ids = {"request_id": "mine", "gen_ai.response.id": "theirs"}
    await api.send(span(attributes=ids, events=[exception()], status=FAILED))
    assert await listed(api) == ["mine"]
    for one in ids.values():
        assert [issue["count"] for issue in (await api.get(path(one)))["issues"]] == [1]


async def test_a_failure_and_logs_that_have_only_its_trace_are_its_own(api):
    await api.send(log("other trace", trace=6), log("hello", trace=5), error("boom", trace=5))
    await api.send(log("other request", trace=5, attributes={"request_id": "r2"}))
    await api.send(span(trace=5, attributes={"request.id": "r1"}))
    await api.send(error("elsewhere", trace=9), worker="w2")
    await api.send(span(trace=9, attributes={"request.id": "r3"}))
    assert [one["message"] for one in (await api.get("requests/r1"))["logs"]] == ["hello", "boom"]
    found = await api.get("requests/r3")
    assert (found["outcome"], found["issues"][0]["title"]) == ("failed", "elsewhere")
    assert "r3" in await listed(api, outcome="failed")
    assert len(await api.all("issues", request_id="r3")) == 1


@pytest.mark.parametrize(
    "failure", [{"events": [exception()]}, {"status": Status(code=Status.STATUS_CODE_ERROR)}]
)
async def test_a_handled_exception_does_not_hide_a_failure_above_it(api, failure):
    root = span("serve", attributes={"request.id": "r1"})
    failed = span("call", parent=root, **failure)
    ok = Status(code=Status.STATUS_CODE_OK)
    await api.send(span("try", parent=failed, status=ok, events=[exception()]), failed, root)
    assert (await api.get("requests/r1"))["outcome"] == "failed"


async def test_a_failure_in_a_shared_trace_is_blamed_on_neither_request(api):
    await api.send(*(span(attributes={"request_id": one}) for one in ("r1", "r2")))
    await api.send(error("boom", trace=1))
    found = await api.get("requests/r1")
    assert (found["outcome"], found["issues"]) == ("unknown", [])
    assert "shares with other requests" in found["notes"][0]


async def test_an_engines_record_stands_for_its_span_and_is_found_by_its_trace(api):
    ids, marked = ("r1", "r2"), {names.REQUEST_RECORDED: True}
    await api.send(*(span(attributes={names.REQUEST_ID: one, **marked}) for one in ids))
    assert await why_missing(api, "r1") == "unknown"
    rows = (request_row(one, NOW - SECOND, NOW, trace=1, flags=wire.FOR_SPAN) for one in ids)
    await api.send(request_summary(*rows))
    await api.send(error("boom", trace=1, at=NOW))
    found = await api.get("requests/r1")
    assert (found["outcome"], found["issues"]) == ("unknown", [])
    assert "shares with other requests" in found["notes"][0]


async def test_requests_that_share_a_failure_keep_their_traces_and_count_apart(api):
    await api.send(error("boom", trace=1, attributes={names.REQUEST_ID: "r1"}))
    more = {
        names.REQUEST_ID: [f"r{n}" for n in range(2, 1001)],
        names.ERROR_TRACE_IDS: [trace_id(n).hex() for n in range(2, 1001)],
        names.ERROR_COUNT: 0,
    }
    await api.send(error("boom", trace=1, attributes=more))
    (issue,) = await api.all("issues")
    assert (issue["count"], issue["requests"]) == (1, 1000)
    for number in (1, 2, 1000):
        found = await api.get(f"requests/r{number}")
        assert (found["outcome"], found["trace_ids"]) == ("failed", [trace_id(number).hex()])
        assert [one["id"] for one in found["issues"]] == [issue["id"]]


async def test_an_anomaly_says_whether_the_requests_own_rows_were_bad(api):
    suspects = {names.ANOMALY_REQUEST_IDS: ["r1", "r2"], names.ANOMALY_ATTRIBUTED: False}
    await api.send(anomaly("h.3.mlp", attributes=suspects))
    assert (await api.get("requests/r2"))["issues"][0]["request"]["attributed"] is False


async def test_issues_open_on_its_workers_are_apart_from_its_own(api):
    await api.send(error("here", at=NOW - 60 * SECOND))
    await api.send(error("on another worker", at=NOW - 60 * SECOND), worker="w2")
    await api.send(error("much later", at=NOW))
    await api.send(request_summary(request_row("r1", NOW - 31 * SECOND, NOW - 30 * SECOND)))
    found = await api.get("requests/r1")
    assert (found["outcome"], found["issues"]) == ("ok", [])
    assert [(one["title"], one["on_workers"]) for one in found["worker_issues"]] == [
        ("here", ["w1"])
    ]


async def test_a_workers_issue_is_found_behind_newer_ones_and_among_many_workers(api):
    wide = error("everywhere", at=NOW - 60 * SECOND)
    often = error("everywhere", at=NOW - 60 * SECOND, attributes={names.ERROR_COUNT: 9})
    sent = batch(wide, worker="w1")
    for number in range(110):
        sent.request.MergeFrom(batch(often, worker=f"other-{number}").request)
    await api.add(type(sent)(sent.signal, sent.request.SerializeToString(), sent.request))
    newer = (error(at=NOW, attributes={names.FINGERPRINT: [f"{n}"]}) for n in range(110))
    await api.send(*newer, worker="w2")
    for worker in ("w1", "other-7", "sound"):
        await api.send(request_summary(request_row("r1", NOW - SECOND, NOW)), worker=worker)
    found = await api.get("requests/r1")
    assert [(one["title"], one["on_workers"]) for one in found["worker_issues"]] == [
        ("everywhere", ["other-7", "w1"])
    ]
    assert found["notes"] == []


@pytest.mark.parametrize(
    ("errors", "kept", "ending"),
    [(0, 0, "records"), (1, 1, "and the 1 error before them"), (60, 50, "its first 50 errors")],
)
async def test_early_errors_stay_among_logs_that_are_cut(api, errors, kept, ending):
    named = {"trace": 5, "attributes": {names.REQUEST_ID: "r1"}}  # so each is found twice
    records = [
        log(f"m{n}", severity=17 if n < errors or n == 299 else 9, at=NOW + n * 1000, **named)
        for n in range(300)
    ]
    await api.send(*records[30:])
    await api.send(*records[:30])
    found = await api.get("requests/r1")
    expected = [f"m{n}" for n in (*range(kept), *range(100, 300))]
    assert [one["message"] for one in found["logs"]] == expected
    assert [note.endswith(ending) for note in found["notes"] if "log records" in note] == [True]


async def test_a_request_is_not_called_ok_where_a_bound_dropped_ids(api):
    rows = request_row("then", NOW - SECOND, NOW), request_row("early", SECOND, 2 * SECOND)
    await api.send(request_summary(*rows))
    await api.send(request_summary(request_row("elsewhere", NOW - SECOND, NOW)), worker="w2")
    await api.send(error("storm", at=NOW, attributes={names.ERROR_REQUESTS_DROPPED: 40}))
    found = await api.get("requests/then")
    assert found["outcome"] == "unknown"
    assert "40 failed requests on w1" in found["notes"][0]
    assert sorted(await listed(api, outcome="ok")) == ["early", "elsewhere"]
    assert "40 requests" in (await api.get("requests"))["notes"][0]
    assert "40 requests" in (await api.http.get("requests/never")).json()["error"]


async def test_a_batch_with_too_many_requests_says_what_it_dropped(api, monkeypatch):
    monkeypatch.setattr(analysis, "MAX_PARTS", 3)
    await api.send(*(span(trace=n, attributes={"request_id": f"r{n}"}) for n in range(1, 6)))
    assert "records of 2 requests" in (await api.get("requests/r1"))["notes"][0]


async def test_damaged_rows_are_a_gap_and_not_an_error(api):
    damaged = {names.REQUESTS_IDS: ["r1"], names.REQUESTS_ROWS: b"short"}
    await api.send(span(names.REQUESTS_SPAN, attributes=damaged))
    assert "1 request that bounds dropped" in (await api.http.get("requests/r1")).json()["error"]


async def test_a_request_whose_worker_ended_under_it_is_interrupted(api):
    await api.send(request_summary(request_row("r1", NOW - SECOND, NOW, flags=wire.RUNNING)))
    last = Heartbeat(started_unix_micro=1, sequence=1, goodbye=True, crashed=True)
    worker = Worker(id="w1", service="llm")
    await api.store.fleet.heartbeats.add(worker, last, interval=1000, collector="c")
    found = await api.get("requests/r1")
    assert found["outcome"] == "interrupted"
    assert found["verdict"] == "It was running on w1, which crashed"


async def hear(api, worker, replica, role, *, started=1, state=State.LIVE):
    described = Worker(id=worker, service="llm", replica=replica, role=role, rank="0")
    heartbeats, beat = api.store.fleet.heartbeats, Heartbeat(started_unix_micro=started, sequence=1)
    await heartbeats.add(described, beat, interval=1000, collector="c")
    await heartbeats.mark(*await heartbeats.headers("llm", worker), state)


async def test_a_request_shows_that_a_rank_which_sent_no_record_of_it_has_vanished(api):
    for replica, seconds_ago in (("b", 600), ("a", 0)):  # One issue has both.
        await hear(api, f"{replica}.front", replica, "frontend")
        await hear(api, f"{replica}.rank", replica, "rank", state=State.VANISHED)
        await api.send(error("gone", at=NOW - seconds_ago * SECOND), worker=f"{replica}.rank")
    await hear(api, "c.front", "c", "frontend")
    await hear(api, "c.other", "c", "frontend", state=State.VANISHED)
    restart = time.time_ns() + SECOND
    await hear(api, "b.restarted", "b", "frontend", started=restart // 1000)

    async def ask(worker, end=NOW - 20 * SECOND, flags=wire.RUNNING):
        name, place = uuid.uuid4().hex, {names.REPLICA: worker[0], names.ROLE: "frontend"}
        row = request_row(name, end, end, flags=flags)
        await api.send(request_summary(row), worker=worker, resource=place)
        found = await api.get(path(name))
        return found["verdict"], [one["on_workers"] for one in found["worker_issues"]]

    assert await ask("a.front") == ("It was running on a, whose rank 0 vanished", [["a.rank"]])
    assert await ask("a.front", flags=0) == ("It has ended, and met no failure", [])
    for worker in ("c.front", "b.restarted"):
        assert await ask(worker, restart) == (f"It is still running on {worker}", [])
    assert len(await listed(api, outcome="interrupted")) == 1


async def test_a_later_request_that_gets_steps_is_not_interrupted_by_a_vanished_rank(api):
    await hear(api, "lost", "a", "rank", state=State.VANISHED)
    await hear(api, "serving", "a", "rank")
    later, place = time.time_ns() + 5 * SECOND, {names.REPLICA: "a", names.ROLE: "rank"}
    for name, sizes, outcome in (("stepped", [1], "running"), ("waiting", [], "interrupted")):
        row = request_row(name, later, later, sizes=sizes, flags=wire.RUNNING)
        await api.send(request_summary(row), worker="serving", resource=place)
        assert (await api.get(path(name)))["outcome"] == outcome


async def test_an_inner_event_does_not_end_a_request_whose_agent_sends_records(api):
    await api.send(span(attributes={names.REQUEST_ID: "r1"}))
    found = await api.get("requests/r1")
    assert found["verdict"] == "The spans that have arrived for it show no failure"

    alive = Heartbeat(started_unix_micro=1, sequence=1)
    worker = Worker(id="w1", service="llm")
    await api.store.fleet.heartbeats.add(worker, alive, interval=1000, collector="c")
    assert await listed(api, outcome="unknown") == ["r1"]
    await api.send(request_summary(request_row("r1", NOW - SECOND, NOW)))
    assert (await api.get("requests/r1"))["verdict"] == "It has ended, and met no failure"


async def test_an_answer_says_that_its_worker_has_dropped_records(api):
    await api.send(request_summary(request_row("r1", NOW - SECOND, NOW)))
    lossy = Heartbeat(started_unix_micro=1, sequence=1, dropped=7)
    worker = Worker(id="w1", service="llm")
    await api.store.fleet.heartbeats.add(worker, lossy, interval=1000, collector="c")
    (note,) = (await api.get("requests/r1"))["notes"]
    assert note.startswith("w1 has dropped 7 records")


async def test_a_storm_does_not_hide_the_most_recent_requests(api):
    ids = [f"r{number}" for number in range(300)]
    ends = {one: NOW - (300 - number) * SECOND for number, one in enumerate(ids)}
    await api.send(request_summary(*(request_row(one, end, end) for one, end in ends.items())))
    failed = [one for one in ids if one != "r298"]
    for order in (failed, failed[::-1]):  # Its summary gives all of them one time.
        await api.send(error("storm", at=NOW, attributes={names.REQUEST_ID: order}))
        assert await listed(api, limit=3) == ["r299", "r298", "r297"]
        assert await listed(api, limit=2, outcome="failed") == ["r299", "r297"]


async def test_a_request_that_was_last_running_long_ago_is_unknown(api):
    await api.send(request_summary(request_row("r1", SECOND, 2 * SECOND, flags=wire.RUNNING)))
    assert (await api.get("requests/r1"))["outcome"] == "unknown"


async def test_lists_are_ordered_and_filtered(api):
    for number, seconds in enumerate([3, 9, 1, 5]):
        end, flags = NOW - (40 - 10 * number) * SECOND, wire.FAILED * (number == 2)
        row = request_row(f"r{number}", end - seconds * SECOND, end, flags=flags)
        origin = {"worker": f"w{number % 2}", "service": "asr" if number == 3 else "llm"}
        await api.send(request_summary(row), **origin)
    between = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(NOW // SECOND - 25))
    assert await listed(api) == ["r3", "r2", "r1", "r0"]
    assert await listed(api, sort="slowest", limit=3) == ["r1", "r3", "r0"]
    assert await listed(api, service="llm", worker="w1") == ["r1"]
    assert await listed(api, since=between) == ["r3", "r2"]
    assert await listed(api, until=between) == ["r1", "r0"]
    assert await listed(api, outcome="failed") == ["r2"]
    assert await listed(api, outcome="ok", limit=2) == ["r3", "r1"]
    for bad in ({"sort": "oldest"}, {"outcome": "fine"}, {"until": "soon"}):
        assert (await api.http.get("requests", params=bad)).status_code == 400


async def test_an_id_that_every_client_sends_stays_bounded(server):
    async with opened(server.url) as api:
        for number in range(records.MAX_CHUNKS + 50):
            await api.send(request_summary(request_row("-", NOW, NOW + number * 1000, sizes=[1])))
        found = await api.get("requests/-")
    assert (found["outcome"], found["steps"]) == ("unknown", records.MAX_CHUNKS)
    (index,) = server.client.keys("*requests:*:index")
    assert sum(map(len, server.client.hvals(index))) == 7 * (records.MAX_CHUNKS + 1)


@pytest.mark.parametrize("shards", [1, 4])
async def test_records_outlast_spans_and_a_failed_request_lasts_longest(server, shards):
    server.client.set("tensortap:format", json.dumps({"version": 1, "shards": shards}))
    async with opened(server.url, max_bytes=2_000_000) as api:
        await api.send(span(trace=5, attributes={names.REQUEST_ID: "healthy"}))
        await api.send(error(attributes={names.REQUEST_ID: "failed"}))
        for _ in range(80):
            await api.send(bulky_span(50_000))
        await api.store.trim()
        assert (await api.http.get(f"traces/{trace_id(5).hex()}")).status_code == 404
        assert (await api.get("requests/healthy"))["outcome"] == "ok"

        async def flood():
            rows = (request_row(uuid.uuid4().hex, NOW, NOW) for _ in range(128))
            await api.send(request_summary(*rows))
            await api.store.trim()

        for reason in ("expired", "unknown"):
            for _ in range(1000):
                await flood()
                if (await api.http.get("requests/healthy")).json().get("reason") == reason:
                    break
            assert await why_missing(api, "healthy") == reason
        assert len((await api.get("requests/failed"))["issues"]) == 1
        held = sum(server.client.memory_usage(key, 0) for key in server.client.keys("*requests:*"))
        assert held < 2_000_000 * records.SHARE * 1.1
