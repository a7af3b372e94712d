import json

import pytest

from tests.support.batches import opened


@pytest.fixture(params=[1, 4], ids=["one shard", "four shards"])
async def api(request, server):
    server.client.set("tensortap:format", json.dumps({"version": 1, "shards": request.param}))
    async with opened(server.url) as store:
        yield store
        assert (await store.get("status"))["index_errors"] == 0
