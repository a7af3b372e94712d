"""Three replicas of the whole model in `layers` mode, each with its own kind of traffic."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines import asking, models, traffic
from tests.support.collector import wait_for

# Prefix-cache hits, the length of answers and the dtype all move a layer's statistics.
KINDS = [
    ("float32", {"shared_prefix": True, "longest": 8}),
    ("float32", {"shared_prefix": False, "longest": 16}),
    ("bfloat16", {"shared_prefix": False, "longest": 3}),
]
seeds = itertools.count()


@pytest.fixture(scope="module")
def replicas(serve):
    model = models.download(models.SMOL)
    started = [
        serve("fleet", model, f"--dtype={dtype}", mode="layers", fork=True) for dtype, _ in KINDS
    ]
    return [server.ready() for server in started]


def send_round(replicas, each):
    with ThreadPoolExecutor(4 * len(replicas)) as pool:
        sent = [
            pool.submit(traffic.send, server, next(seeds), **kind)
            for _ in range(each)
            for server, (_, kind) in zip(replicas, KINDS, strict=True)
        ]
    for one in sent:
        one.result()


def health_of(collector, server):
    """That of the server's replica, and those of the others."""
    health = {one["id"]: one["health"] for one in asking.replicas(collector, "fleet")}
    pid = str(server.process.pid)
    (first,) = (one for one in asking.workers(collector, "fleet") if one["pid"] == pid)
    return health.pop(first["replica"]), list(health.values())


def test_unlike_traffic_and_dtypes_raise_nothing(replicas, collector):
    wait_for(lambda: len(asking.canary_runs(collector, "fleet")) == 3, timeout=120)
    first = asking.canary_runs(collector, "fleet")
    send_round(replicas, 8)
    for server in replicas:
        server.plant("hasten_canary")
    send_round(replicas, 8)
    wait_for(
        lambda: all(
            runs > first[one] for one, runs in asking.canary_runs(collector, "fleet").items()
        )
    )
    asking.judged(collector, "fleet")
    assert asking.titles(collector, "fleet") == []
    assert [one["health"] for one in asking.replicas(collector, "fleet")] == ["healthy"] * 3


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_200_mixed_requests_raise_nothing(replicas, collector):
    send_round(replicas, 67)
    asking.judged(collector, "fleet")
    assert asking.titles(collector, "fleet") == []


def test_a_canary_amid_a_request_changes_neither_its_answer_nor_its_steps(replicas, collector):
    server, body = replicas[1], {"max_tokens": 12, "ignore_eos": True, "logprobs": 1}
    expected = server.complete("Rivers flow", **body)["choices"][0]["logprobs"]
    before = sum(asking.canary_runs(collector, "fleet").values())
    server.plant("hasten_canary")
    answer = server.complete("Rivers flow", **body)
    assert answer["choices"][0]["logprobs"]["tokens"] == expected["tokens"]
    wait_for(lambda: sum(asking.canary_runs(collector, "fleet").values()) > before)
    found = asking.request(
        collector,
        answer["id"],
        lambda one: one["steps"] >= 12 and (one["answer"] or {}).get("entropy"),
    )
    assert found["steps"] == 12
    listed = collector.api("requests", service="fleet", limit=500)["requests"]
    assert [one["id"] for one in listed if "canary" in one["id"]] == []


def test_a_small_fault_in_one_layer_of_a_running_replica_is_named(replicas, collector):
    server = replicas[1]
    server.plant("scale_output", "model.layers.5.mlp", 1.05)
    server.plant("hasten_canary")
    server.complete("Hello", max_tokens=1)
    wait_for(lambda: asking.issues(collector, "fleet"), timeout=120)
    asking.judged(collector, "fleet")
    (issue,) = asking.issues(collector, "fleet")
    assert (issue["kind"], issue["workers"]) == ("canary", 1)
    assert issue["title"].endswith("first in model.layers.5")
    assert health_of(collector, server) == ("unhealthy", ["healthy"] * 2)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_replica_with_a_wrong_rope_base_is_named(serve, replicas, collector, tmp_path):
    replicas[1].plant("remove_hooks")
    replicas[1].plant("hasten_canary")
    replicas[1].complete("Hello", max_tokens=1)
    before = asking.titles(collector, "fleet")
    model = models.reconfigured(tmp_path / "model", rope_theta=10_000)
    odd = serve("fleet", model, mode="layers", fork=True).ready()
    (rank,) = wait_for(
        lambda: [
            one
            for one in asking.ranks(collector, "fleet")
            if os.getpgid(int(one["pid"])) == odd.process.pid
        ]
    )

    def canary():
        (page,) = collector.api("workers", worker=rank["id"])["workers"]
        return page["heartbeat"]["models"][0]["canary"] or {}

    wait_for(lambda: canary().get("state") == "wrong", timeout=180)
    assert canary()["layer"] == "model.layers.0"
    asking.judged(collector, "fleet")
    added = [one for one in asking.issues(collector, "fleet") if one["title"] not in before]
    # On one host its table of frequencies differs too. If that is seen first, the canary yields.
    assert {(one["kind"], one["workers"]) for one in added} in (
        {("canary", 1)},
        {("weights", 1)},
        {("canary", 1), ("weights", 1)},
    )
    assert health_of(collector, odd)[0] == "unhealthy"
    assert odd.stop() == odd.STOP_STATUS


def test_a_normal_stop_of_all_adds_nothing(replicas, collector):
    before = asking.titles(collector, "fleet")
    for server in replicas:
        server.process.terminate()
    assert [server.ended() for server in replicas] == [one.STOP_STATUS for one in replicas]
    assert asking.settled_titles(collector, "fleet") == before
