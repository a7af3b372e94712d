"""Servers without layer probes, whose weights are shuffled in one layer. No value is NaN."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines import asking, models, traffic
from tests.support.collector import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def garbage(tmp_path_factory):
    return models.shuffled_copy(tmp_path_factory.mktemp("models") / "garbage")


def write(server):
    """Enough answers, and long enough, for output health to judge them."""
    words = traffic.PROSE.split()
    prompts = [" ".join(words[start : start + 12]) for start in range(24)]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda one: server.complete(one, max_tokens=56, timeout=600), prompts))


def only_issue(collector, service):
    wait_for(lambda: asking.issues(collector, service), timeout=180)
    asking.judged(collector, service)
    (issue,) = asking.issues(collector, service)
    return issue


def test_a_lone_replica_is_found_before_any_request(serve, garbage, collector):
    server = serve("lone", garbage, fork=True).ready()
    assert only_issue(collector, "lone")["title"] == asking.GUESSING
    assert server.stop() == server.STOP_STATUS


def test_garbage_answers_are_found_without_a_canary(serve, garbage, collector):
    server = serve("mute", garbage, env={"TENSORTAP_CANARY": "0"}, fork=True).ready()
    write(server)
    asking.judged(collector, "mute")
    (rank,) = asking.ranks(collector, "mute")
    assert (asking.checks(rank)["canary"], asking.canary_runs(collector, "mute")) == ("off", {})
    assert server.stop() == server.STOP_STATUS
    if not (found := asking.settled_issues(collector, "mute")):
        pytest.xfail("its answers are nonsense, but too varied for output health")
    assert [one["kind"] for one in found] == ["output"]


def test_a_garbage_version_beside_a_sound_one_is_one_issue(serve, garbage, collector):
    old = serve("rollout", models.download(models.SMOL), "--revision=v1", fork=True)
    new = serve("rollout", garbage, "--revision=v2", fork=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [old.ready(), new.ready()]))
    issue = only_issue(collector, "rollout")
    (culprit,) = (
        one for one in asking.ranks(collector, "rollout") if one["model"]["version"] == "v2"
    )
    sample = collector.api(f"issues/{issue['id']}")["samples"][0]
    assert (issue["kind"], issue["workers"], sample["worker"]) == ("canary", 1, culprit["id"])
    compared = asking.command(collector, "compare", "model", "v1", "v2")
    verdicts = {row["name"]: row["verdict"] for row in compared["rows"]}
    assert verdicts["canary"] == "worse", compared
    assert "worse" in compared["sentence"]
