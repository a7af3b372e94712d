"""Every version opens the Redis data of every earlier one."""

import json
import re
import time
from pathlib import Path

import pytest

from tensortap_collector.store.connection import FORMAT_VERSION
from tests.support.batches import error, opened, trace_id
from tests.support.redis_fixture import DESTINATION, FOLDER, FOR_EVER, answers, load

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[3]
LAYOUT = ROOT / "collector/tensortap_collector/store/README.md"


def fixture(version):
    return json.loads((FOLDER / f"redis-{version}.json").read_text())


async def test_format_1_gives_the_same_answers_and_goes_on_counting_and_exporting(server):
    stored = fixture(1)
    load(stored, server)
    async with opened(server.url, DESTINATION, **FOR_EVER) as api:
        await api.store.trim()
        assert await answers(api) == stored["answers"]
        failed = await api.get("requests/request-1")
        assert failed["outcome"] == "failed"
        assert [one["id"] for one in failed["issues"]] == stored["answers"]["request"]
        assert failed["workers"] == [failed["issues"][0]["request"]["worker"]]

        (crowded,) = await api.all("issues", q="crowded")
        workers = await api.store.issues.workers(crowded["id"])
        await api.send(error("crowded"), worker="new")
        assert [one["count"] for one in await api.all("issues", q="crowded")] == [102]
        assert workers == {"w1"}
        assert await api.store.issues.workers(crowded["id"]) == {*workers, "new"}

        await api.store.issues.set_status(crowded["id"], "resolved")
        await api.send(error("crowded", at=time.time_ns()), worker="later")
        periods = [await api.get(f"issues/{crowded['id']}", trend=t) for t in ("1h", "all")]
        assert [one["blame_covers"]["count"] for one in periods] == [1, 103]
        assert periods[1]["breakdowns"]["worker"]["values"][0] == {"value": "w1", "count": 101}

        await api.store.parked.release("retry")
        items = 0
        for queue in api.store.export_queues(DESTINATION.name):
            while taken := await queue.reclaim(idle=0) or await queue.read(wait=0):
                assert all(queue.signal.request_type.FromString(b.data()).ByteSize() for b in taken)
                items += sum(each.items for each in taken)
                await queue.acknowledge(taken)
        status = await api.get("status")
    (destination,) = status["destinations"]
    assert 0 < items < destination["exported"] == sum(status["stored"].values())
    assert (destination["backlog"], destination["parked"], status["index_errors"]) == (0, 0, 0)


def test_the_current_formats_fixture_has_every_documented_kind_of_key():
    layout = LAYOUT.read_text()
    kinds = re.findall(r"`(.+?)`", " ".join(re.findall(r"(?m)^\| (`.+?) \|", layout)))
    patterns = {kind: re.sub("[A-Z]+", "[^:]+", kind) for kind in kinds}
    keys = [key.partition("}:")[2] for key in fixture(FORMAT_VERSION)["keys"] if "}:" in key]
    lacking = [k for k, p in patterns.items() if not any(re.fullmatch(p, key) for key in keys)]
    # A store need not have these, as the fixture proves.
    optional = (
        "issues:cursors",
        "issues:changes",
        "sessions",
        "requests:",
        "configurations",
        "releases",
        "paces",
    )
    optional += ("issue:ID:workers",)
    assert [kind for kind in lacking if not kind.startswith(optional)] == []
    assert [k for k in keys if not any(re.fullmatch(p, k) for p in patterns.values())] == []


def fields_of(answer):
    if isinstance(answer, list):
        return {name for each in answer for name in fields_of(each)}
    if not isinstance(answer, dict):
        return set()
    keyed_by_values = ("attributes", "counters", "configuration", "live_workers", "by_status")
    return {*answer, *fields_of([v for k, v in answer.items() if k not in keyed_by_values])}


async def test_the_reference_names_every_field_that_the_api_finds_in_the_fixture(server):
    load(fixture(FORMAT_VERSION), server)
    async with opened(server.url, DESTINATION, **FOR_EVER) as api:
        lists = "status issues requests logs logs/new tensors faults batches replicas workers"
        paths = [*lists.split(), "models", "settings", "parked", "requests/request-1"]
        paths += [f"issues/{one['id']}" for one in (await api.get("issues", limit=10))["issues"]]
        paths.append(f"traces/{trace_id(10_002).hex()}/summary")
        fields = fields_of([await api.get(path) for path in paths])
    reference = ROOT / "docs/reference"
    pages = (reference / "api.md").read_text() + (reference / "python.md").read_text()
    assert fields - set(re.findall(r"`(?:\w+\.)?(\w+)`", pages)) == set()
