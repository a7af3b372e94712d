"""Three replicas in `layers` mode, each with its own kind of traffic."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines import asking, traffic
from tests.engines.models import poisoned_copy

# Prefix-cache hits and the length of answers both move a layer's size.
KINDS = [
    {"shared_prefix": True, "longest": 12},
    {"shared_prefix": False, "longest": 4},
    {"shared_prefix": False, "longest": 30},
]
seeds = itertools.count()


@pytest.fixture(scope="module")
def replicas(serve, tmp_path_factory):
    # Layer 11 is where this model's first token becomes hundreds of times larger than the others.
    model = poisoned_copy(tmp_path_factory.mktemp("models") / "deep", layers=14)
    started = [serve("fleet", model, mode="layers") for _ in KINDS]
    return [server.ready() for server in started]


def send_round(replicas, each):
    with ThreadPoolExecutor(4 * len(replicas)) as pool:
        sent = [
            pool.submit(traffic.send, server, next(seeds), **kind)
            for _ in range(each)
            for server, kind in zip(replicas, KINDS, strict=True)
        ]
    return len([one.result() for one in sent])


def test_mixed_traffic_raises_nothing(replicas, collector):
    began, sent = time.monotonic(), 0
    while sent < 200 or time.monotonic() - began < 60:  # The comparison needs several windows.
        sent += send_round(replicas, 12)
    assert asking.titles(collector, "fleet") == []
    assert [one["health"] for one in asking.replicas(collector, "fleet")] == ["healthy"] * 3


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_scaled_layer_in_the_same_traffic_is_found(replicas, collector):
    replicas[1].plant("scale_output", "model.layers.5.mlp", 20)
    deadline, sent = time.monotonic() + 150, 0  # On a busy machine, that is too few samples.
    while not asking.issues(collector, "fleet") and (sent < 450 or time.monotonic() < deadline):
        sent += send_round(replicas, 6)
    (issue,) = asking.issues(collector, "fleet")
    assert (issue["kind"], issue["workers"]) == ("divergence", 1)
    assert "model.layers.5" in issue["title"]
    health = {one["id"]: one["health"] for one in asking.replicas(collector, "fleet")}
    (culprit,) = (
        one
        for one in asking.workers(collector, "fleet")
        if one["pid"] == str(replicas[1].process.pid)
    )
    assert (health.pop(culprit["replica"]), *health.values()) == ("unhealthy", "healthy", "healthy")


def test_a_normal_stop_of_all_adds_nothing(replicas, collector):
    before = asking.titles(collector, "fleet")
    for server in replicas:
        server.process.terminate()
    assert [server.ended() for server in replicas] == [one.STOP_STATUS for one in replicas]
    assert asking.settled_titles(collector, "fleet") == before
