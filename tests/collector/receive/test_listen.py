import asyncio

import httpx
import pytest
from prometheus_client import CollectorRegistry
from starlette.routing import Route

from tensortap_collector.access import Gate
from tensortap_collector.receive import listen
from tensortap_collector.settings import Settings

pytestmark = pytest.mark.anyio


async def test_a_request_that_a_stop_cuts_short_is_told_to_come_back(monkeypatch, caplog):
    monkeypatch.setattr(listen, "_GRACE_SECONDS", 0.05)
    began = asyncio.Event()

    async def never_done(request):
        began.set()
        await asyncio.Future()

    routes = [Route("/v1/traces", never_done, methods=["POST"])]
    gate = Gate(Settings(), CollectorRegistry())
    with listen.reserve("127.0.0.1:0", "http") as port:
        url = listen.url_of(port, tls=None)
        async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
            async with listen.serving_http(routes, port, gate=gate):
                posting = asyncio.create_task(client.post(f"{url}/v1/traces"))
                await began.wait()
            reply = await posting
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert not any(record.exc_info for record in caplog.records)
