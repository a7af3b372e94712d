import random

import pytest

from tensortap_proto import attributes as names
from tests.support.batches import SECOND, START, anomaly, batch, error, opened, trace_id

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


@pytest.mark.parametrize(("workers", "tolerance"), [(2_000, 0), (4_000, 0.07)])
async def test_workers_are_counted_exactly_then_closely(server, workers, tolerance):
    async with opened(server.url) as api:
        for first in [*range(0, workers, 1_000), 0]:
            parts = [batch(error(), worker=f"w{n}") for n in range(first, first + 1_000)]
            await api.add(parts[0].decode(parts[0].signal, b"".join(p.data for p in parts)))
        assert (await only_issue(api))["workers"] == pytest.approx(workers, rel=tolerance)
