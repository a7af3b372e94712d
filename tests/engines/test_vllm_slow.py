"""A throttled replica beside sound peers, and a throttled rank of two."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines import asking
from tests.engines.models import GPT, download
from tests.support.collector import WITH_SLOW, running_collector, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def collector():
    with running_collector(config="heartbeat_seconds = 5", env=WITH_SLOW) as running:
        yield running


@contextlib.contextmanager
def throttled(pid):
    """It runs for a fifth of the time, as under a cgroup's CPU limit."""
    done = threading.Event()

    def throttle():
        while not done.wait(0.01):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.04)
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def rank_of(collector, service, server, number):
    """Or None, until its heartbeat has come."""
    for one in asking.ranks(collector, service):
        if one["rank"] == number and os.getpgid(int(one["pid"])) == server.process.pid:
            return one
    return None


def slow_samples(collector, service, replica):
    """Not of other replicas, which a busy machine may truly slow down."""
    own = {one["id"] for one in asking.workers(collector, service) if one["replica"] == replica}
    return [
        sample
        for issue in asking.issues(collector, service, kind="slow")
        for sample in collector.api(f"issues/{issue['id']}")["samples"]
        if sample["worker"] in own
    ]


def check_throttled_rank(collector, service, servers, ranks):
    """It is throttled from its first step, so only its peers can show that."""
    rank = wait_for(lambda: rank_of(collector, service, servers[1], str(ranks - 1)))

    def serve_and_ask():
        list(pool.map(lambda one: one.complete("Hi", max_tokens=8, ignore_eos=True), servers))
        return slow_samples(collector, service, rank["replica"])

    with throttled(int(rank["pid"])), ThreadPoolExecutor(len(servers)) as pool:
        (sample,) = wait_for(serve_and_ask, timeout=240)
    assert sample["worker"] == rank["id"]
    assert "peers'" in sample["message"]
    assert ("Rank 1 is late" in sample["message"]) == (ranks == 2)
    health = {one["id"]: one["health"] for one in asking.replicas(collector, service)}
    assert health[rank["replica"]] != "healthy"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_throttled_rank_is_its_replicas_only_culprit(serve, collector, small_model, ranks):
    service, model = f"throttled-{ranks}", small_model if ranks == 1 else GPT
    download(GPT)
    with contextlib.ExitStack() as stack:
        servers = [serve(service, model, fork=True, ranks=ranks) for _ in range(3)]
        for server in servers:
            stack.callback(server.close)
        check_throttled_rank(collector, service, [one.ready() for one in servers], ranks)
