import asyncio
import os
import signal
import stat

import psutil
import pytest
import redis

from tensortap_collector.settings import StartupError
from tensortap_collector.store.embedded import private_redis
from tests.support.collector import running_collector, wait_for


def with_redis(data_dir, use):
    """Call `use` with a client while the private Redis runs."""

    async def scenario():
        async with private_redis(data_dir, max_memory=64 << 20) as url:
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
