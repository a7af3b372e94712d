import random
import time
from collections import Counter
from datetime import datetime
from unittest.mock import ANY

import pytest

from tensortap_collector.analyze import analyze
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import SECOND, START, anomaly, batch, error, log, opened, trace_id
from tests.support.heartbeats import heartbeat

pytestmark = pytest.mark.anyio


async def only_issue(api):
    (issue,) = await api.all("issues")
    return await api.get(f"issues/{issue['id']}")


async def test_one_cause_on_many_workers_is_one_issue_that_says_where(api):
    for n in random.Random(1).sample(range(12), 12):
        resource = {names.HOST_NAME: "gpu-17" if n else "gpu-2", names.GPU_ID: "G", names.RANK: 0}
        failure = error(f"out of memory: {n} MiB", at=START + n * SECOND)
        await api.send(failure, worker=f"w{n % 3}", resource=resource)

    issue = await only_issue(api)

    assert [issue[field] for field in ("title", "service", "status", "count", "workers")] == [
        *("out of memory: 0 MiB", "llm", "open", 12, 3)
    ]
    assert issue["first_seen"] == "2025-06-15T15:06:40.000000Z"
    assert issue["last_seen"] == "2025-06-15T15:06:51.000000Z"
    assert [int(s["message"].split()[3]) for s in issue["samples"]] == [0, 11, 10, 9, 8, 7]
    assert issue["breakdowns"]["host"] == {
        "values": [{"value": "gpu-17", "count": 11}, {"value": "gpu-2", "count": 1}],
        "other": 0,
        "live_workers": ANY,
    }
    assert issue["breakdowns"].keys() == {"worker", "host", "gpu", "rank"}


@pytest.mark.parametrize("step", [1, -1])
async def test_a_tensor_issue_names_the_deepest_module_in_any_order_of_arrival(api, step):
    blame = {
        names.ANOMALY_REQUEST_IDS: ["r2"],
        names.ANOMALY_ROWS: [1],
        names.ANOMALY_ATTRIBUTED: True,
        names.ANOMALY_LIMIT: float("nan"),
    }
    spans = [
        anomaly("h.3", kind="explosion", at=START - SECOND),
        anomaly("h.3.mlp.c_fc", attributes=blame),
        anomaly("h.3.mlp.c_proj", at=START + SECOND),
        *(anomaly("h.3", at=START + n * SECOND) for n in range(2, 10)),
    ]
    for each in spans[::step]:
        await api.send(each)

    issue = await only_issue(api)

    assert (issue["title"], issue["kind"], issue["count"]) == ("nan in h.3.mlp.c_fc", "tensor", 11)
    sample = issue["samples"][0]
    assert (sample["request_ids"], sample["trace_id"]) == (["r2"], trace_id(1).hex())
    found = sample["anomaly"]
    assert (found["rows"], found["attributed"], found["limit"]) == ([1], True, "NaN")
    assert [found["statistics"][name] for name in ("nan", "max", "min")] == [8, "Infinity", None]
    assert [(layer["name"], layer["max"]) for layer in found["preceding"]] == [("h.2", 3.5)]
    assert issue["breakdowns"]["tensor"]["values"][0] == {"value": "h.3", "count": 9}
    assert issue["breakdowns"]["model_version"]["values"] == [{"value": "1", "count": 11}]


async def test_pages_hold_each_issue_once_the_latest_first(api):
    chance, latest = random.Random(2), {}
    for _ in range(150):
        cause = (chance.choice(["llm", "asr"]), chance.choice("ghijklmnopqrstuvwxyz"))
        at = chance.randrange(10)
        latest[cause] = max(at, latest.get(cause, 0))
        await api.send(error(cause[1], at=START + at * SECOND), service=cause[0])

    listed = [(issue["service"], issue["title"]) for issue in await api.all("issues", limit=3)]

    assert sorted(listed) == sorted(latest)
    assert [latest[cause] for cause in listed] == sorted(latest.values(), reverse=True)
    of_asr = await api.all("issues", service="asr", limit=4)
    assert [issue["title"] for issue in of_asr] == [t for s, t in listed if s == "asr"]


async def test_breakdowns_are_capped_and_a_late_culprit_still_shows(api):
    for n in range(130):
        await api.send(error(), error(), worker=f"w{n}")
    for _ in range(20):
        await api.send(error(), worker="late")

    issue = await only_issue(api)

    workers = issue["breakdowns"]["worker"]
    assert (issue["workers"], len(workers["values"])) == (131, 100)
    assert workers["values"][0] == {"value": "late", "count": 20}
    assert sum(v["count"] for v in workers["values"]) + workers["other"] == issue["count"] == 280


async def test_workers_are_counted_exactly_then_closely(server):
    async with opened(server.url) as api:
        for workers, tolerance in [(2_000, 0), (4_000, 0.07)]:
            for first in (workers - 2_000, workers - 1_000, 0):
                record = error()
                parts = [batch(record, worker=f"w{n}") for n in range(first, first + 1_000)]
                await api.add(parts[0].decode(parts[0].signal, b"".join(p.data for p in parts)))
            assert (await only_issue(api))["workers"] == pytest.approx(workers, rel=tolerance)


async def test_a_culprit_that_takes_turns_with_many_others_is_not_pushed_out(api):
    for n in range(120):
        await api.send(error(), error(), worker=f"w{n}")
    for n in range(40):
        await api.send(error(), worker="late")
        await api.send(error(), worker=f"new{n}")

    top = (await only_issue(api))["breakdowns"]["worker"]["values"][0]

    assert top["value"] == "late"
    assert 30 <= top["count"] <= 40


async def test_an_issue_is_compared_with_the_live_workers_of_its_service(api):
    def place(n):
        described = {names.HOST_NAME: f"gpu-{n // 2}", names.GPU_MODEL: "H100"}
        described |= {names.GPU_DRIVER: "550", names.SERVICE_VERSION: "3"}
        return {"worker": f"w{n}", "resource": described}

    for n in range(40):
        await api.send(log(), **place(n))
    await api.send(log(), service="other", **place(34))
    for n in (34, 35):
        await api.send(*(error() for _ in range(16)), **place(n))
    await api.send(error(), **place(0))

    issue = await only_issue(api)

    assert issue["blame"] == "97% on host gpu-17, which runs 5% of the workers"
    assert (issue["culprit"]["dimension"], issue["culprit"]["values"]) == ("host", ["gpu-17"])
    assert issue["live_workers"] == 40
    assert issue["breakdowns"]["host"]["live_workers"] == {"gpu-17": 2, "gpu-0": 2}
    assert issue["breakdowns"].keys() >= {"gpu_model", "gpu_driver", "service_version"}
    assert issue["grouped_by"]


async def test_a_folded_storm_counts_in_full(api):
    now = time.time_ns()
    await api.send(error(at=now, attributes={names.ERROR_COUNT: 2}))
    storm = {names.ERROR_COUNT: 99_998, names.ERROR_FIRST_TIME: START}
    await api.send(error(at=now + 1000, attributes=storm))

    issue = await only_issue(api)

    assert issue["count"] == sum(issue["trend"]["counts"]) == 100_000
    assert issue["breakdowns"]["worker"]["values"] == [{"value": "w1", "count": 100_000}]
    assert [sample["count"] for sample in issue["samples"]] == [2, 99_998]
    assert issue["first_seen"] == "2025-06-15T15:06:40.000000Z"


async def test_trends_place_occurrences_by_their_own_time(api):
    now = time.time_ns()
    minutes_ago = [5, 0, 5, 200, 30, 5, 3 * 1440, 40 * 1440]
    for age in minutes_ago:
        await api.send(error(at=now - age * 60 * SECOND))

    for period, length, total in (("1h", 60, 5), ("24h", 24, 6), ("30d", 30, 7)):
        (issue,) = await api.all("issues", trend=period)
        start = datetime.fromisoformat(issue["trend"]["start"]).timestamp()
        step = issue["trend"]["step_seconds"]
        expected = Counter((now // SECOND - age * 60 - start) // step for age in minutes_ago)
        assert issue["trend"]["counts"] == [expected[n] for n in range(length)]
        assert sum(issue["trend"]["counts"]) == total


async def test_a_sample_comes_with_its_workers_preceding_logs(api):
    await api.send(log("long before", at=START - 3600 * SECOND))
    await api.send(*(log(f"step {n}", at=START - (30 - n) * SECOND) for n in range(40)))
    await api.send(log("another's", at=START - SECOND), worker="w2")
    await api.send(error())

    (sample,) = (await only_issue(api))["samples"]

    assert [one["message"] for one in sample["logs"]] == [f"step {n}" for n in range(10, 30)]


@pytest.mark.parametrize(
    ("recorded", "finds", "misses"),
    [
        (f"cmpl-{'a1' * 8}", [f"cmpl-{'a1' * 8}-0", f"cmpl-{'a1' * 8}-12"], [f"cmpl-{'a2' * 8}-0"]),
        (f"resp_{'b' * 16}", [f"resp_{'b' * 16}_1"], ["resp_"]),
        ("chatcmpl-order-7", ["order-7"], ["order", "chatcmpl-order", "chatcmpl-order-7-1"]),
        ("cmpl-order", ["order"], ["order-7", "cmpl-order-7", "chatcmpl-order"]),
        ("job-7", [], ["7", "job", "job-7-0"]),
    ],
)
async def test_a_request_is_found_by_each_id_that_its_client_may_hold(api, recorded, finds, misses):
    await api.send(anomaly("h.3", attributes={names.ANOMALY_REQUEST_IDS: [recorded]}))

    for spelling in (recorded, *finds):
        assert len(await api.all("issues", request_id=spelling)) == 1, spelling
    for spelling in misses:
        assert await api.all("issues", request_id=spelling) == [], spelling


async def test_a_failed_request_is_found_by_its_id(api):
    many = {names.REQUEST_ID: [f"r{n}" for n in range(200)]}
    await api.send(error("timed out", trace=7, attributes=many), worker="w7")
    await api.send(error("timed out", at=START + SECOND, attributes={names.REQUEST_ID: "r150"}))
    await api.send(anomaly("h.3", attributes={names.ANOMALY_REQUEST_IDS: ["r150", "x"]}))
    await api.send(log(attributes={names.REQUEST_ID: "healthy"}))

    found = await api.all("issues", request_id="r150", limit=1)

    assert [issue["title"] for issue in found] == ["timed out", "nan in h.3"]
    assert found[0]["request"] == {
        "time": "2025-06-15T15:06:40.000000Z",
        "worker": "w7",
        "trace_id": trace_id(7).hex(),
    }
    assert await api.all("issues", request_id="healthy") == []
    assert await api.all("issues", request_id="r150", service="other") == []


async def test_filters_combine_and_reach_past_many_other_issues(api):
    await api.send(error("CUDA out of Memory"), error("disk full", at=START - SECOND))
    await api.send(anomaly("h.3"))
    others = [{names.FINGERPRINT: f"f{n}"} for n in range(600)]
    await api.send(*(error("noise", at=START + SECOND, attributes=one) for one in others))

    async def titles(**filters):
        return [issue["title"] for issue in (await api.get("issues", limit=2, **filters))["issues"]]

    assert await titles(q="memory cuda") == ["CUDA out of Memory"]
    assert await titles(kind="tensor,stuck") == ["nan in h.3"]
    assert await titles(q="disk", since="2025-06-15T15:06:40Z") == []
    (disk,) = await api.all("issues", q="disk", kind="error", status="open")
    assert await titles(q=disk["id"][:8]) == ["disk full"]


@pytest.mark.parametrize("query", ["status=closed", "kind=bug", "trend=2h"])
async def test_an_unknown_choice_is_refused_with_the_known_ones(api, query):
    response = await api.http.get(f"issues?{query}")
    assert response.status_code == 400
    assert response.json()["error"].startswith(f"{query.split('=')[0]} must be one")


async def test_only_an_occurrence_after_its_resolution_makes_an_issue_regress(api):
    async def status():
        (issue,) = await api.all("issues")
        assert await api.all("issues", status=issue["status"])
        return issue["status"]

    await api.send(error())
    issue_id = (await only_issue(api))["id"]
    for _ in range(3):  # so that the shard which sees it come back varies
        before = time.time_ns()
        assert (await api.set_status(issue_id, "resolved"))["status"] == "resolved"
        for _ in range(6):
            await api.send(error(at=before))
        assert await status() == "resolved"
        assert await api.all("issues", status="open,regressed") == []
        await api.send(error(at=time.time_ns()))
        assert await status() == "regressed"
    await api.set_status(issue_id, "muted")
    await api.send(error(at=time.time_ns()))
    assert await status() == "muted"
    assert (await api.set_status(issue_id, "open"))["count"] == 23
    assert await status() == "open"


async def test_an_issue_from_a_clock_that_runs_ahead_can_be_resolved(api):
    await api.send(error(at=time.time_ns() + 600 * SECOND))
    issue = await api.set_status((await only_issue(api))["id"], "resolved")
    assert issue["status"] == "resolved"


async def test_a_bad_change_of_status_is_refused_and_changes_nothing(api):
    await api.send(error())
    path = f"issues/{(await only_issue(api))['id']}/status"
    for body in ({"status": "regressed"}, {"status": []}, {"state": "muted"}, [], "x" * 20_000):
        assert (await api.http.post(path, json=body)).status_code == 400
    # What a form on another site can send.
    assert (await api.http.post(path, content='{"status": "muted"}')).status_code == 400
    assert (await api.http.post("issues/00/status", json={"status": "muted"})).status_code == 404
    assert (await only_issue(api))["status"] == "open"


@pytest.mark.parametrize("skew", [-86_400, 600, 86_400])
async def test_an_issue_from_a_wrong_clock_regresses_and_shows_in_the_trend(api, skew):
    async def fail(after):
        now = time.time_ns() + after * SECOND
        sent = batch(error(at=now + skew * SECOND))
        await api.store.add(sent, analyze(sent, now))

    await fail(-30)
    await api.set_status((await only_issue(api))["id"], "resolved")
    await fail(1)

    issue = await only_issue(api)
    assert issue["status"] == "regressed"
    assert sum(issue["trend"]["counts"]) >= 1


@pytest.mark.parametrize(
    ("steps", "errors", "is_blamed"),
    [(100, 81, True), (8_100, 81, False), (8_100, 900, True)],
    ids=["even traffic", "errors follow the traffic", "errors exceed the traffic"],
)
async def test_a_worker_is_not_blamed_for_doing_most_of_the_work(api, steps, errors, is_blamed):
    for n in range(10):
        worker = Worker(id=f"w{n}", service="llm")
        beat = heartbeat(worker.id, steps=100 if n else steps)
        await api.store.fleet.heartbeats.add(worker, beat, interval=10_000, collector="c")
        await api.send(error(attributes={names.ERROR_COUNT: 1 if n else errors}), worker=worker.id)
    assert bool((await only_issue(api))["culprit"]) == is_blamed
