import asyncio
import contextlib
import json
import logging
import time

import pytest

from tensortap_collector.export.webhook import notify
from tensortap_proto import attributes as names
from tests.support.batches import error, opened
from tests.support.redis_server import RedisServer
from tests.support.webhook import Webhook

pytestmark = pytest.mark.anyio


@pytest.fixture
def server():
    with RedisServer() as running:
        running.client.set("tensortap:format", json.dumps({"version": 1, "shards": 4}))
        yield running


@pytest.fixture
async def api(server):
    async with opened(server.url) as store:
        yield store


@pytest.fixture
def hook():
    with Webhook() as running:
        yield running


@contextlib.asynccontextmanager
async def notifying(api, *hooks, collectors=1):
    urls = [hook.url for hook in hooks]
    tasks = [
        asyncio.create_task(notify(api.store, urls, public_url="https://tap.example", pause=0.01))
        for _ in range(collectors)
    ]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


async def settled(api, *, sent=0, dropped=0):
    async with asyncio.timeout(20):
        while (await api.get("status"))["notices"] != {"sent": sent, "dropped": dropped}:
            await asyncio.sleep(0.01)


async def recur(api, message="boom"):
    for _ in range(12):  # into several shards
        await api.send(error(message, at=time.time_ns()))


async def test_three_collectors_tell_of_an_issue_and_each_regression_once(api, hook):
    async with notifying(api, hook, collectors=3):
        await recur(api)
        await settled(api, sent=1)
        (issue,) = await api.all("issues")
        for sent in (2, 3):
            await api.set_status(issue["id"], "resolved")
            await api.send(error("boom"))  # a late replay
            await recur(api)
            await settled(api, sent=sent)
        await api.set_status(issue["id"], "muted")
        await recur(api)
        await recur(api, "another")
        await settled(api, sent=4)

    assert [(one["event"], one["title"]) for one in hook.issues()] == [
        *(("new", "boom"), ("regressed", "boom"), ("regressed", "boom"), ("new", "another"))
    ]
    assert len({one["event_id"] for one in hook.issues()}) == 4
    assert hook.accepted[0]["text"].startswith("*New issue* in `llm`: `boom`\n")
    assert hook.accepted[0]["text"].endswith(f"https://tap.example/issues/{issue['id']}")


async def test_a_failing_webhook_is_retried_and_holds_back_no_other(api, hook, caplog):
    caplog.set_level(logging.INFO)
    with Webhook() as failing:
        failing.status = 503
        async with notifying(api, failing, hook):
            await recur(api)
            await settled(api, sent=1)
            for status in (429, 200):
                attempts, failing.status = failing.attempts, status
                while failing.attempts == attempts and not failing.accepted:
                    await asyncio.sleep(0.01)
            await settled(api, sent=2)
    assert len(failing.issues()) == len(hook.issues()) == 1
    assert "retrying" in caplog.text
    assert "secret" not in caplog.text


async def test_a_refused_message_is_dropped_and_counted(api, hook):
    hook.status = 404
    async with notifying(api, hook):
        await recur(api)
        await settled(api, dropped=1)
    assert hook.attempts == 1


async def test_what_a_dead_collector_took_is_sent_by_another(api, hook):
    await recur(api)
    await api.store.webhooks.queue([hook.url])
    assert await api.store.webhooks.take(hook.url, count=10, lease=0.05)
    async with notifying(api, hook):
        await settled(api, sent=1)
    assert len(hook.issues()) == 1


async def test_a_burst_shares_messages_and_workers_text_stays_text(api, hook):
    title = "<!channel> `x` & <http://a.example|b>"
    await api.send(*(error(title, attributes={names.FINGERPRINT: f"f{n}"}) for n in range(25)))
    await api.store.webhooks.queue([hook.url])
    async with notifying(api, hook):
        await settled(api, sent=25)
    assert [len(message["issues"]) for message in hook.accepted] == [10, 10, 5]
    assert "`&lt;!channel&gt; 'x' &amp; &lt;http" in hook.accepted[0]["text"]


async def test_notices_for_a_webhook_that_is_gone_expire_with_all_their_bytes(server, hook):
    async with opened(server.url, max_age=0.001, max_issue_age=0.001) as api:
        await api.send(error(attributes={names.REQUEST_ID: "r1"}))
        await api.store.webhooks.queue([hook.url])
        await api.set_status((await api.all("issues"))[0]["id"], "resolved")
        await asyncio.sleep(0.01)
        await api.store.trim()
        status = await api.get("status")
    assert (status["storage"]["bytes"], status["notices"]["dropped"]) == (0, 1)
    assert not list(server.client.scan_iter("*issue*"))


async def test_muting_an_issue_silences_a_notice_that_was_waiting(api, hook):
    await recur(api)
    await api.store.webhooks.queue([hook.url])
    (issue,) = await api.all("issues")
    await api.set_status(issue["id"], "muted")
    async with notifying(api, hook):
        await settled(api, dropped=1)
    assert hook.attempts == 0
