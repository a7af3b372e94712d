import random
import threading

import pytest

from tensortap_collector.query import traces
from tensortap_collector.store import batches, log_tail
from tensortap_proto import attributes as names
from tests.support.batches import (
    SECOND,
    START,
    anomaly,
    bulky_span,
    exception,
    log,
    opened,
    span,
    tensor,
    trace_id,
    window,
)

pytestmark = pytest.mark.anyio


async def messages(api, **filters):
    return [record["message"] for record in await api.all("logs", **filters)]


async def test_a_trace_is_gathered_from_all_its_batches_and_holds_nothing_else(api):
    root = span("root", trace=7)
    await api.send(span("child", trace=7, parent=root), span("other", trace=8), worker="w2")
    await api.send(root)

    trace = await api.get(f"traces/{trace_id(7).hex()}")

    spans = [s for r in trace["resourceSpans"] for scope in r["scopeSpans"] for s in scope["spans"]]
    assert sorted(s["name"] for s in spans) == ["child", "root"]
    assert {s.get("parentSpanId", "") for s in spans} == {root.span_id.hex(), ""}


async def test_a_log_record_is_shown_whole(api):
    attributes = {names.CATEGORY: "scheduler", "odd": [float("-inf"), b"\xff", 2**63 - 1]}
    record = log("queue at 90", severity=13, trace=3, attributes=attributes)
    await api.send(record, resource={names.HOST_NAME: "gpu-17"})
    assert await api.all("logs") == [
        {
            "time": "2025-06-15T15:06:40.000000Z",
            "service": "llm",
            "worker": "w1",
            "host": "gpu-17",
            "severity": "warning",
            "severity_number": 13,
            "logger": "scheduler",
            "message": "queue at 90",
            "event_name": None,
            "trace_id": trace_id(3).hex(),
            "span_id": None,
            "attributes": {names.CATEGORY: "scheduler", "odd": ["-Infinity", "/w==", 2**63 - 1]},
        }
    ]


@pytest.mark.parametrize("effort", [500, 2])
async def test_log_pages_agree_with_a_plain_filter_of_all_records(api, monkeypatch, effort):
    monkeypatch.setattr(batches, "MAX_SEARCH_BATCHES", effort)
    chance, sent = random.Random(3), {}
    for _ in range(30):
        origin = {"service": chance.choice(["llm", "asr"]), "worker": chance.choice(["w1", "w2"])}
        start, records = chance.randrange(100), []
        for _ in range(chance.randrange(1, 8)):
            message = f"{chance.choice(['Größe', 'cache'])} {len(sent)}"
            second, severity = start + chance.randrange(25), chance.choice([5, 9, 13, 17])
            sent[message] = origin | {"at": second, "level": severity, "trace": len(sent) % 4}
            at = START + second * SECOND
            records.append(log(message, severity=severity, at=at, trace=sent[message]["trace"]))
        await api.send(*records, **origin)

    for filters, keeps in [
        ({}, lambda text, r: True),
        ({"service": "asr"}, lambda text, r: r["service"] == "asr"),
        ({"worker": "w2", "severity": "9"}, lambda text, r: r["worker"] == "w2" and r["level"] > 5),
        ({"severity": "ERROR"}, lambda text, r: r["level"] == 17),
        ({"trace": trace_id(2).hex()}, lambda text, r: r["trace"] == 2),
        ({"text": "GRÖSSE 1"}, lambda text, r: "Größe 1" in text),
        ({"since": "2025-06-15T17:07:40+02:00"}, lambda text, r: r["at"] >= 60),
    ]:
        found = await messages(api, limit=7, **filters)
        assert found
        assert sorted(found) == sorted(text for text, r in sent.items() if keeps(text, r))
        times = [sent[text]["at"] for text in found]
        assert times == sorted(times, reverse=True)
    assert await messages(api, since="15m") == []


async def test_many_batches_at_one_instant_are_all_listed(api, monkeypatch):
    monkeypatch.setattr(batches, "MAX_SEARCH_BATCHES", 2)
    for n in range(300):
        await api.send(log(str(n)))
    assert sorted(map(int, await messages(api, limit=120))) == list(range(300))


async def test_tensors_show_each_layer_over_time(api):
    for n in (1, 0, 2):
        layers = [tensor("h.0", max=float(n), count=8), tensor("h.1"), tensor("out[0]")]
        await api.send(span(), window(*layers, at=START + n * 10 * SECOND), anomaly("h.0"))

    rows = await api.all("tensors", limit=2)

    assert [row["name"] for row in rows] == ["h.0", "h.1", "out[0]"] * 3
    assert [row["max"] for row in await api.all("tensors", name="*.0")] == [2, 1, 0]
    assert [row["position"] for row in await api.all("tensors", name="out[0]")] == [2, 2, 2]
    assert len(await api.all("tensors", since="2025-06-15T15:06:50Z")) == 6
    assert {key: value for key, value in rows[0].items() if value is not None} == {
        **{"time": "2025-06-15T15:07:00.000000Z", "start": "2025-06-15T15:06:59.000000Z"},
        **{"service": "llm", "worker": "w1", "model": "gpt2", "version": "1", "steps": 7},
        **{"trace_id": trace_id(1).hex(), "position": 0, "name": "h.0", "dtype": "float32"},
        **{"shape": [1, 8], "max": 2.0, "count": 8},
    }


@pytest.mark.parametrize(
    "wanted", [{"service": "asr"}, {"worker": "w9"}, {"model": "t5"}, {"version": "2"}]
)
async def test_a_tensor_query_reads_no_unrelated_batch(api, server, wanted):
    await api.send(window(tensor("it"), model="t5", version="2"), service="asr", worker="w9")
    for _ in range(5):
        await api.send(window(tensor("other")))
        await api.send(span(), service="asr", worker="w9")
    server.client.config_resetstat()

    assert [row["name"] for row in await api.all("tensors", **wanted)] == ["it"]
    assert server.client.info("commandstats")["cmdstat_xrange"]["calls"] == 1


async def trace_pages(api, number):
    pages, cursor = [], ""
    while cursor is not None:
        page = await api.get(f"traces/{trace_id(number).hex()}", cursor=cursor)
        scopes = [scope for group in page["resourceSpans"] for scope in group["scopeSpans"]]
        pages.append([one["name"] for scope in scopes for one in scope["spans"]])
        cursor = page.get("next_cursor")
    return pages


async def test_a_large_trace_comes_in_pages_bounded_in_spans_and_bytes(api, monkeypatch):
    monkeypatch.setattr(traces, "PAGE_SPANS", 4)
    for start, end in [(0, 9), (9, 10), (10, 16)]:
        await api.send(span(trace=8), *(span(str(n), trace=7) for n in range(start, end)))
    pages = await trace_pages(api, 7)
    assert list(map(len, pages)) == [4] * 4
    assert sorted(int(name) for page in pages for name in page) == list(range(16))

    await api.send(*(bulky_span(1_100_000, trace=9) for _ in range(3)))
    assert list(map(len, await trace_pages(api, 9))) == [2, 1]


async def test_a_trace_in_thousands_of_batches_is_read_to_its_end(server):
    async with opened(server.url) as api:
        for n in range(1_200):
            await api.send(span(events=[exception()] if n in (0, 1_199) else []))
        assert sum(map(len, await trace_pages(api, 1))) == 1_200
        tree = await traces.tree(api.store, trace_id(1))
    assert (sum(bool(node.failure) for node in tree.nodes), tree.is_read) == (2, True)


async def test_a_full_tree_still_takes_failures_and_says_what_it_lacks(api, monkeypatch):
    monkeypatch.setattr(traces, "MAX_SPANS", 3)
    await api.send(*(span() for _ in range(10)), span("last", events=[exception()]))
    await api.send(span())
    tree = await traces.tree(api.store, trace_id(1))
    assert [node.name for node in tree.nodes if node.failure] == ["last"]
    assert (len(tree.nodes), tree.left_out, tree.is_read) == (4, 8, True)

    monkeypatch.setattr(traces, "MAX_READ_BYTES", 1)
    assert not (await traces.tree(api.store, trace_id(1))).is_read


async def test_new_logs_come_once_by_their_arrival_however_many_they_are(api, monkeypatch):
    monkeypatch.setattr(log_tail, "_BATCHES", 4)
    await api.send(log("before"))
    page, found = await api.get("logs/new"), []
    for n in range(20):
        await api.send(log(str(n), at=START - n * SECOND, severity=13), log("quiet"))
        await api.send(log("another's", severity=13), service="asr")
    while not found or page["more"]:
        page = await api.get("logs/new", cursor=page["next_cursor"], service="llm", severity="warn")
        found += [int(one["message"]) for one in page["logs"]]
    assert sorted(found) == list(range(20))
    assert (await api.get("logs/new", cursor=page["next_cursor"]))["logs"] == []


async def test_new_logs_that_were_trimmed_unread_are_counted(server):
    async with opened(server.url, max_bytes=100_000) as api:
        await api.send(log())
        cursor = (await api.get("logs/new"))["next_cursor"]
        for n in range(60):
            await api.send(log(random.Random(n).randbytes(3_000)))
        page = await api.get("logs/new", cursor=cursor)
    assert 0 < page["missed"] == 60 - len(page["logs"])


async def test_a_large_batch_is_redacted_off_the_event_loop_as_it_is_read(api, monkeypatch):
    def redacted(data, message_type):
        threads.add(threading.current_thread())
        return data

    threads = set()
    await api.send(log("x" * 100_000))
    monkeypatch.setattr("tensortap_collector.store.batches.redacted", redacted)
    assert len(await api.all("logs")) == 1
    assert threads
    assert threading.current_thread() not in threads


async def test_a_trace_with_too_many_logs_says_so_and_keeps_its_late_error(api, monkeypatch):
    monkeypatch.setattr(traces, "MAX_LOGS", 3)
    await api.send(*(log(trace=77) for _ in range(5)), log("late", severity=17, trace=77))
    summary = await api.get(f"traces/{trace_id(77).hex()}/summary")
    assert (summary["complete"], summary["counts"]["logs"]) == (False, 6)
    assert [record["message"] for record in summary["errors"]] == ["late"]
