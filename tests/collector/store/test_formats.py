"""Every version opens the Redis data of every earlier one."""

import json
import re
import time
from pathlib import Path

import pytest

from tensortap_collector.store.connection import FORMAT_VERSION
from tests.support.batches import error, opened
from tests.support.redis_fixture import DESTINATION, FOLDER, FOR_EVER, answers, load

pytestmark = pytest.mark.anyio

DOCS = Path(__file__).parents[3] / "docs/reference"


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
    layout = (DOCS / "storage.md").read_text().partition("\n## Layout")[2].partition("\n## ")[0]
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
