"""Pasted ids and the list of services, whose parts lie on several shards."""

import time

import pytest

from tensortap_proto import attributes as names
from tests.support.batches import error, log, request_row, request_summary, span, trace_id

pytestmark = pytest.mark.anyio


async def matches(api, pasted):
    found = await api.get("find", id=pasted)
    return [(one["kind"], one["id"], one["about"]) for one in found["matches"]]


async def test_a_worker_that_is_on_several_shards_counts_once(api):
    for number in range(24):
        place = {"host.name": f"gpu-{1 if number % 6 < 4 else 17}"}
        await api.send(log(), worker=f"w{number % 6}", resource=place)
    assert await matches(api, "host=GPU-1,") == [("host", "gpu-1", "4 workers")]
    assert await matches(api, "w5") == [("worker", "w5", "on gpu-17")]


async def test_a_process_id_finds_its_worker(api):
    for pid in (4242, 42421):
        await api.send(log(), worker=f"w{pid}", resource={names.PROCESS_PID: pid})
    assert await matches(api, "pid=4242") == [("worker", "w4242", "")]


async def test_requests_traces_and_issues_are_found_on_any_shard(api):
    now = time.time_ns()
    for number in range(1, 7):
        await api.send(request_summary(request_row(f"r{number}", now, now)), span(trace=number))
        await api.send(error(attributes={names.FINGERPRINT: [f"{number}"]}))
        assert [one[:2] for one in await matches(api, f"r{number}")] == [("request", f"r{number}")]
        assert await matches(api, f"{number:032x}") == [("trace", trace_id(number).hex(), "")]
    for issue in await api.all("issues"):
        await api.set_status(issue["id"], "resolved")
        assert await matches(api, issue["id"][:6]) == [("issue", issue["id"], "boom")]


async def test_odd_text_matches_nothing(api):
    now = time.time_ns()
    await api.send(request_summary(request_row("untraced", now, now)))
    await api.send(error("untraced too"))
    for pasted in ("0" * 32, "/", "a/", "%", "\0", "é" * 200, "id=", "[.*]"):
        assert (await api.http.get("find", params={"id": pasted})).status_code == 404, pasted


async def test_every_service_is_listed_once(api):
    services = sorted(["llm", "llm-large", "llm, 2", 'a", "b', "é", *(f"s{n}" for n in range(8))])
    for service in services:
        await api.send(log(), service=service)
        await api.send(error(), service=service, worker="w2")
    assert await api.store.services() == services
