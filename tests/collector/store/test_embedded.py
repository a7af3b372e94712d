import asyncio
import os
import shutil
import signal
import stat

import psutil
import pytest
import redis

from tensortap_collector.settings import StartupError
from tensortap_collector.store import StoreUnavailable
from tensortap_collector.store.embedded import private_redis
from tests.support.batches import error, opened
from tests.support.collector import running_collector, wait_for


def with_redis(data_dir, use):
    """Call `use` with a client while the private Redis runs."""

    async def scenario():
        async with private_redis(data_dir, retention_bytes=8 << 20) as url:
            with redis.Redis.from_url(url, decode_responses=True) as client:
                return await asyncio.to_thread(use, client)

    return asyncio.run(scenario())


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("name", ["a b%#?", "long" * 40])
def test_data_survives_a_restart_whatever_the_folder_is_called(tmp_path_factory, name):
    data_dir = tmp_path_factory.mktemp("d") / name
    with_redis(data_dir, lambda client: client.set("kept", "yes"))
    assert with_redis(data_dir, lambda client: client.get("kept")) == "yes"


def test_it_is_durable_never_evicts_and_is_closed_to_other_users(tmp_path):
    config = with_redis(tmp_path, lambda client: client.config_get("*"))
    assert (config["appendonly"], config["appendfsync"]) == ("yes", "always")
    assert (config["maxmemory-policy"], config["port"]) == ("noeviction", "0")
    for path in [tmp_path / "redis", *tmp_path.rglob("*.aof")]:
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def test_a_redis_that_dies_is_restarted_with_its_data(tmp_path):
    def crash_and_read(client):
        def read():
            try:
                return client.get("kept")
            except redis.ConnectionError:
                return None

        client.set("kept", "yes")
        process = psutil.Process(client.info()["process_id"])
        process.kill()
        wait_for(lambda: ended(process))
        return wait_for(read)

    assert with_redis(tmp_path, crash_and_read) == "yes"


def test_a_folder_takes_one_collector(tmp_path):
    with pytest.raises(StartupError, match="Another collector is using"):
        with_redis(tmp_path, lambda _: with_redis(tmp_path, print))


def test_without_redis_server_the_message_gives_both_ways_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    with pytest.raises(StartupError, match=r"(?s)apt install redis-server.*--redis redis://"):
        with_redis(tmp_path, print)


def test_an_unusable_folder_or_damaged_data_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="Cannot keep data in"):
        with_redis(tmp_path / "file", print)

    with_redis(tmp_path, lambda client: client.set("kept", "yes"))
    next(tmp_path.rglob("*.incr.aof")).write_text("damaged\n" * 10)
    with pytest.raises(StartupError, match=r"Redis did not start.*redis-check-aof"):
        with_redis(tmp_path, print)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_collector(signal_number):
    with running_collector() as collector:
        children = psutil.Process(collector.process.pid).children(recursive=True)
        assert children
        collector.stop(signal_number)
        wait_for(lambda: all(map(ended, children)))


@pytest.mark.parametrize(
    ("damage", "kept", "said"),
    [
        (lambda data: data, ["a", "b"], ""),
        (lambda data: data[:-5], ["a"], "cut short by 5 B"),
        (lambda data: data[: data.rindex(b"*3")], ["a"], "cut short by"),
        (lambda data: data[:-5] + bytes(5), ["a"], "cut short by 5 B"),
        (lambda data: data + bytes(100_000), ["a", "b"], "of zeros"),
    ],
    ids=["sound", "within a command", "between commands", "zeroed", "zeros appended"],
)
def test_a_damaged_file_is_loaded_as_far_as_it_goes_and_named(tmp_path, caplog, damage, kept, said):
    with_redis(tmp_path, lambda client: [client.set(key, "value") for key in "ab"])
    path = next(tmp_path.rglob("*.incr.aof"))
    path.write_bytes(damage(path.read_bytes()))

    for _ in range(2):
        assert sorted(with_redis(tmp_path, lambda client: client.keys())) == kept
    assert [said in one and path.name in one for one in caplog.messages] == [True] * bool(said)


@pytest.mark.anyio
async def test_a_full_disk_is_named_and_stops_writes_but_no_query(tmp_path, monkeypatch, caplog):
    usage = shutil.disk_usage(tmp_path)

    async def leave_free(free, said):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
        await asyncio.to_thread(wait_for, lambda: said in caplog.text)

    async with private_redis(tmp_path, retention_bytes=8 << 20) as url, opened(url) as api:
        await api.send(error())
        await leave_free(0, f"The disk of {tmp_path}/redis is full")
        with pytest.raises(StoreUnavailable, match="disk is full"):
            await api.send(refused := error())
        with pytest.raises(StoreUnavailable, match="disk is full"):
            await api.store.check()
        assert [issue["count"] for issue in await api.all("issues")] == [1]
        await leave_free(1 << 30, "has room again")
        await api.send(refused)
        assert [issue["count"] for issue in await api.all("issues")] == [2]

    await leave_free(0, "")
    with pytest.raises(StartupError, match=r"is full.*40.0 MiB of disk"):
        async with private_redis(tmp_path, retention_bytes=8 << 20):
            pass
