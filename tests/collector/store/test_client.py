"""The store on each kind of Redis: with passwords and TLS, a Cluster, Sentinel and Valkey."""

import asyncio
import shutil

import pytest

from tensortap_collector.store import (
    Destination,
    Store,
    StoreError,
    StoreIncompatible,
    StoreUnavailable,
)
from tests.support.batches import batch, error, opened
from tests.support.certificates import Certificates
from tests.support.redis_load import mixed_load
from tests.support.redis_server import (
    RedisServer,
    fail_over,
    free_port,
    moving_slot,
    redis_cluster,
    redis_sentinel,
)

pytestmark = pytest.mark.anyio

D = Destination(name="d")
ACL = "~tensortap:* +@all -@dangerous +info"  # as in docs/deploying.md


async def insist(call, *arguments):
    """As a sender would."""
    async with asyncio.timeout(60):
        while True:
            try:
                return await call(*arguments)
            except StoreUnavailable:
                await asyncio.sleep(0.05)


async def drain(api):
    exported = []
    for queue in api.store.export_queues("d"):
        taken = await queue.reclaim(idle=0, count=1000) + await queue.read(count=1000, wait=0)
        await queue.acknowledge(taken)
        exported += [each.data() for each in taken]
    return sorted(exported)


async def assert_each_counted_once(api, sent):
    assert not any([await insist(api.add, each) for each in sent])
    (issue,) = await api.all("issues")
    assert issue["count"] == len(sent)
    assert await drain(api) == sorted(each.data for each in sent)
    assert (await api.get("status"))["index_errors"] == 0


async def exercise(url):
    async with opened(url, D) as api:
        await mixed_load(api, 1)
        for queue in api.store.export_queues("d"):
            for taken in await queue.read(count=1, wait=0):
                await queue.hold([taken])
                await queue.park(taken, "no")
        assert (await api.store.parked.release("retry"))[0] == 2
        await api.store.trim()
        await api.store.check()
        assert len(await drain(api)) == 6
        assert [len(await api.all(name)) for name in ("issues", "logs", "workers")] == [3, 21, 1]
        assert (await api.get("status"))["index_errors"] == 0


async def refusal(url):
    with pytest.raises(StoreError) as raised:
        await Store.open(url)
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


async def test_a_password_and_an_acl_user_with_few_rights_are_enough():
    with RedisServer(tcp=True, password="p@ss/hunter2") as server:
        server.client.execute_command("ACL", "SETUSER", "tap", "on", ">hunter2", *ACL.split())
        host = f"127.0.0.1:{server.port}"
        await exercise(f"redis://tap:hunter2@{host}")
        await exercise(f"redis://:p%40ss%2Fhunter2@{host}/1")
        assert "password" in await refusal(f"redis://tap:hunter22@{host}")
        assert "Authentication required" in await refusal(f"redis://{host}")


async def test_mutual_tls_works_and_an_unknown_server_is_not_trusted(tmp_path):
    files, port = Certificates(tmp_path), free_port()
    options = ("--tls-cert-file", files.server_cert, "--tls-key-file", files.server_key)
    with RedisServer("--tls-port", str(port), "--tls-ca-cert-file", files.ca, *options):
        identity = f"ssl_certfile={files.client_cert}&ssl_keyfile={files.client_key}"
        url = f"rediss://127.0.0.1:{port}?{identity}"
        await exercise(f"{url}&ssl_ca_certs={files.ca}")
        assert "certificate verify failed" in await refusal(url)
        assert "ssl_ca_certs" in await refusal(f"{url}&ssl_ca_certs={tmp_path}/missing")
        assert "rediss" in await refusal(url.replace("rediss:", "redis:"))


@pytest.mark.skipif(not shutil.which("valkey-server"), reason="needs valkey-server on PATH")
async def test_valkey_works():
    with RedisServer(program="valkey-server") as server:
        assert "valkey_version" in server.client.info()
        await exercise(server.url)


async def test_a_cluster_keeps_each_batch_once_through_a_moving_slot_and_a_failover():
    sent = [batch(error()) for _ in range(180)]
    with redis_cluster(replicas=1, node_timeout=1.5) as (first, second, third):
        async with opened(first.url, D) as api:
            for each in sent[:60]:
                await insist(api.add, each)

            state = max(second.client.keys("*:state"), key=second.client.hlen)
            slot = second.client.execute_command("CLUSTER", "KEYSLOT", state)
            with moving_slot(slot, second, third):
                assert not await api.store.ready()
                before = third.client.execute_command("CLUSTER", "COUNTKEYSINSLOT", slot)
                await asyncio.gather(*map(api.add, sent[60:120]), return_exceptions=True)
                assert third.client.execute_command("CLUSTER", "COUNTKEYSINSLOT", slot) == before
            for each in sent[60:120]:
                await insist(api.add, each)

            fail_over(first, replicated=True)
            for each in sent[120:]:
                await insist(api.add, each)
        # A collector that starts now finds the Cluster by its second address.
        async with opened(f"{first.url},127.0.0.1:{second.port}", D) as api:
            await assert_each_counted_once(api, sent)


async def test_sentinel_leads_to_the_new_master_after_a_crash():
    sent = [batch(error()) for _ in range(10)]
    with redis_sentinel(password="hunter2", down_after=30) as (url, master, sentinel):
        assert "redis+sentinel://" in await refusal(sentinel.url)
        assert "master's name" in await refusal(url.replace("/main", "/other"))
        async with opened(url.replace("@", f"@127.0.0.1:{free_port()},"), D) as api:
            for each in sent[:5]:
                await insist(api.add, each)
            master.wait_for_replicas()
            # Only now, or a master that is merely slow would be replaced too early.
            sentinel.client.sentinel_set("main", "down-after-milliseconds", 500)
            fail_over(master)
            for each in sent[5:]:
                await insist(api.add, each)
            await assert_each_counted_once(api, sent)


async def test_a_planned_failover_is_followed_while_the_old_master_still_takes_writes():
    with redis_sentinel(down_after=10) as (url, master, sentinel):
        (replica,) = master.replicas
        sentinel.client.sentinel_set("main", "failover-timeout", 30_000)
        async with opened(url) as api:
            await api.send(error())
            master.wait_for_replicas()
            sentinel.client.sentinel_failover("main")
            async with asyncio.timeout(60):
                while sentinel.client.sentinel_master("main")["port"] != replica.port:
                    await asyncio.sleep(0.02)
            await insist(api.store.follow_master)
            await api.send(error())
        async with opened(replica.url) as api:
            assert (await api.get("status"))["stored"]["logs"] == 2


@pytest.mark.parametrize(
    "url",
    [
        "redis+sentinel://:hunter2@127.0.0.1:{port}",
        "redis+sentinel://:hunter2@127.0.0.1:port/main",
        "redis+sentinel://:hunter2@127.0.0.1:{port}/main/first",
        "redis+sentinel://127.0.0.1:{port}/main?sentinel_pasword=hunter2",
    ],
)
async def test_a_bad_sentinel_url_is_refused_without_repeating_its_password(url):
    with pytest.raises(StoreIncompatible) as raised:
        await Store.open(url.format(port=free_port()))
    assert "hunter2" not in str(raised.value)
