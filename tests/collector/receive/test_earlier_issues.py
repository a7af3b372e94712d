import time

import pytest
from prometheus_client import CollectorRegistry

from tensortap_collector.analyze import grouping, occurrences
from tensortap_collector.receive.ingest import Ingest
from tests.support.batches import SECOND, batch, error, opened

pytestmark = pytest.mark.anyio

WRAPPED = "Server error: the cache has no free blocks"
KILLED, CRASHED = (f"the runner was stopped, signal={name}" for name in ("SIGKILL", "SIGSEGV"))


@pytest.fixture
async def api(server):
    async with opened(server.url) as store:
        yield store


async def stored_earlier(api, monkeypatch, message, status):
    with monkeypatch.context() as patch:
        patch.setattr(occurrences, "cause_of", lambda *said: grouping.cause_of(*said).listed)
        await api.send(error(message))
    (issue,) = await api.all("issues")
    await api.set_status(issue["id"], status)
    return issue["id"]


async def issues_after(api, *messages):
    ingest = Ingest(api.store, CollectorRegistry())
    for message in messages:
        sent = batch(error(message, at=time.time_ns() + SECOND))
        await ingest.keep(sent.signal, sent.data)
    found = await api.all("issues", status="open,regressed,resolved,muted")
    return {issue["id"]: (issue["count"], issue["status"]) for issue in found}


@pytest.mark.parametrize(("status", "after"), [("muted", "muted"), ("resolved", "regressed")])
async def test_a_stored_issue_keeps_its_errors(api, monkeypatch, status, after):
    earlier = await stored_earlier(api, monkeypatch, WRAPPED, status)
    assert await issues_after(api, WRAPPED, WRAPPED) == {earlier: (3, after)}


async def test_a_stored_issue_of_two_causes_keeps_only_that_of_its_title(api, monkeypatch):
    earlier = await stored_earlier(api, monkeypatch, KILLED, "muted")
    found = await issues_after(api, CRASHED, KILLED)
    assert found.pop(earlier) == (2, "muted")
    assert list(found.values()) == [(1, "open")]


async def test_a_muted_wrapper_hides_nothing_that_it_wraps(api, monkeypatch):
    wrapper = "Error: the request failed\n  at f (a.js:1:2)\nCaused by: Error: the disk is full"
    earlier = await stored_earlier(api, monkeypatch, wrapper, "muted")
    found = await issues_after(api, wrapper)
    assert found.pop(earlier) == (1, "muted")
    assert list(found.values()) == [(1, "open")]
