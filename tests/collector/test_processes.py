"""`--workers N` and `--roles`."""

import contextlib
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest

from tests.support.collector import COMMAND, clean_environment, running_collector, wait_for
from tests.support.heartbeats import beat, heartbeat
from tests.support.otlp_client import send, spans_request
from tests.support.redis_server import RedisServer

REQUESTS = "tensortap_receive_requests_total"
OK = grpc.StatusCode.OK


def extra_process(collector):
    children = psutil.Process(collector.process.pid).children()
    return next(each for each in children if "run_extra" in " ".join(each.cmdline()))


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def send_until_each_process_has_some(collector):
    sent = 0
    while not all(
        collector.metric(REQUESTS, process=process, transport=transport)
        for process in "01"
        for transport in ("grpc", "http")
    ):
        assert send(collector, spans_request("a")).status == OK
        assert send(collector, spans_request("b"), over="http").status == 200
        sent += 2
        assert sent < 200
    return sent


def test_workers_share_the_ports_a_private_redis_and_one_export_and_are_replaced(sink):
    with running_collector("--workers", "2", "--export", sink.http_endpoint) as collector:
        collector.client.headers["connection"] = "close"
        sent = send_until_each_process_has_some(collector)
        assert [collector.metric(REQUESTS) for _ in range(8)] == [sent] * 8

        second = [*COMMAND, "--workers", "2", "--grpc", collector.grpc, "--http", collector.http]
        done = subprocess.run(second, capture_output=True, env=clean_environment(), timeout=60)
        assert b"Address already in use" in done.stderr

        first_total = collector.metric(REQUESTS, process="0")
        killed = extra_process(collector)
        killed.kill()
        wait_for(lambda: "Process 1 exited" in collector.output())
        assert collector.metric(REQUESTS) == first_total

        def is_back():
            with contextlib.suppress(httpx.TransportError):
                return collector.metric("tensortap_process_up") == 2

        wait_for(is_back)
        sent += send_until_each_process_has_some(collector)
        assert collector.api("status")["stored"]["spans"] == sent
        replacement = extra_process(collector)
        assert collector.stop() == 0
        assert has_ended(replacement)
        assert "Traceback" not in collector.output()
    assert len(sink.spans) == len({span.span_id for span in sink.spans}) == sent


def test_every_worker_checks_tokens_and_none_outlives_a_killed_collector():
    with running_collector("--workers", "2", env={"TENSORTAP_INGEST_TOKEN": "t"}) as collector:
        collector.client.headers["connection"] = "close"
        for _ in range(16):
            assert send(collector, spans_request("a")).status == grpc.StatusCode.UNAUTHENTICATED
            assert send(collector, spans_request("a"), over="http").status == 401
        extra = extra_process(collector)
        collector.stop(signal.SIGKILL)
        wait_for(lambda: has_ended(extra))


def test_a_collector_that_only_reads_follows_sentinel_to_another_master():
    def is_queried(server):
        return "cmdstat_evalsha" in server.client.info("commandstats")

    with (
        RedisServer(tcp=True) as old,
        RedisServer(tcp=True) as new,
        RedisServer("--sentinel", tcp=True) as sentinel,
    ):
        # Both stay masters, as in the seconds before Sentinel demotes the old one.
        sentinel.client.sentinel_monitor("main", "127.0.0.1", old.port, 1)
        url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
        with running_collector("--roles", "query", redis=url):
            assert (is_queried(old), is_queried(new)) == (True, False)
            sentinel.client.sentinel_remove("main")
            sentinel.client.sentinel_monitor("main", "127.0.0.1", new.port, 1)
            wait_for(lambda: is_queried(new))


def test_each_role_does_its_part_and_no_other(sink):
    with RedisServer() as redis, contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(role):
            arguments = ["--roles", role, "--export", sink.http_endpoint]
            return stack.enter_context(running_collector(*arguments, redis=redis.url))

        ingest, query = pool.map(start, ["ingest", "query"])
        assert send(ingest, spans_request("a")).status == OK
        beat(ingest, heartbeat("w1"))
        assert "w1" in [worker["id"] for worker in query.api("workers")["workers"]]
        assert "query role" in ingest.client.get("/api/v1/status").json()["error"]
        assert send(query, spans_request("b")).status == grpc.StatusCode.UNIMPLEMENTED
        with pytest.raises(httpx.HTTPStatusError, match="404"):
            beat(query, heartbeat("w2"))
        assert query.api("status")["destinations"][0]["backlog"] == 1

        export = start("export")
        wait_for(lambda: query.api("status")["destinations"][0]["exported"] == 1)
        assert [span.name for span in sink.spans] == ["a"]
        for collector in (ingest, query, export):
            assert collector.client.get("/readyz").status_code == 200
            assert collector.metric("tensortap_export_items_total") == (collector is export)

        redis.client.config_set("maxmemory", 1)
        assert [each.client.get("/readyz").status_code for each in (ingest, query)] == [503, 200]
        redis.kill()
        assert query.client.get("/readyz").status_code == 503
