"""Two tensor-parallel ranks, and a model from the hub.

A server takes 4 GB, so each ends, in its last test, before the next one starts.
"""

import contextlib
import os
import signal

import httpx
import pytest

from tests.engines import asking, traffic
from tests.engines.models import GPT, download
from tests.support.collector import wait_for

PROMPT = "The old lighthouse keeper"


@pytest.fixture(scope="module")
def failing(serve):
    download(GPT)
    # Twice the default, since a loaded machine stalls sound steps.
    env = {"TENSORTAP_STUCK_STEP_FLOOR": "10000"}
    return serve("failing", GPT, ranks=2, mode="layers", fork=True, env=env).ready()


@pytest.fixture(scope="module")
def dying(serve):
    download(GPT)
    return serve("dying", GPT, ranks=2).ready()


def test_greedy_text_is_that_of_transformers(failing):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(download(GPT))
    prompt = tokenizer(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(download(GPT))
    expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
    assert PROMPT + failing.complete(PROMPT, max_tokens=8)["choices"][0]["text"] == expected


def test_each_rank_names_itself_and_the_models_commit(failing, collector):
    ranks = asking.ranks(collector, "failing")
    assert sorted(worker["rank"] for worker in ranks) == ["0", "1"]
    assert {worker["model"]["version"] for worker in ranks} == {download(GPT).name}


def test_a_stopped_rank_is_named_with_the_waiting_request_until_it_runs_again(failing, collector):
    """Before any anomaly, after which steps have more probes and are not timed for a while."""
    (rank,) = (one for one in asking.ranks(collector, "failing") if one["rank"] == "1")
    with failing.streaming(PROMPT, request_id="waiting", max_tokens=100) as lines:
        for _ in range(24):  # so that its steps have a like
            next(lines)
        os.kill(int(rank["pid"]), signal.SIGSTOP)
        try:
            issue = asking.issue_of(collector, "failing", "waiting")
        finally:
            os.kill(int(rank["pid"]), signal.SIGCONT)
    failing.complete(PROMPT, max_tokens=1)  # It serves again, and has dropped that request.
    wait_for(lambda: collector.api(f"issues/{issue['id']}")["recovered_at"])
    found = collector.api(f"issues/{issue['id']}")
    assert (found["kind"], found["count"], found["workers"]) == ("stuck", 1, 1)
    assert found["samples"][0]["worker"] == rank["id"]
    assert "Rank 1 is silent" in found["samples"][0]["message"]
    path = f"/api/v1/issues/{issue['id']}/status"
    collector.client.post(path, json={"status": "resolved"}).raise_for_status()
    asking.resolve_pauses(collector, "failing")  # With these heartbeats, it vanished even sooner.


def test_a_nan_that_both_ranks_see_is_one_failure(failing, collector):
    failing.plant("scale_output", "transformer.h.5.mlp", "nan")
    request_id = failing.complete(PROMPT, max_tokens=1)["id"]
    failing.plant("remove_hooks")
    asking.issue_of(collector, "failing", request_id)
    asking.caught_up(collector, "failing")
    (issue,) = asking.issues(collector, "failing")
    assert issue["title"].startswith("NaN in transformer.h.5")
    assert (issue["count"], issue["requests"]) == (1, 1)


def test_an_exception_in_both_ranks_is_one_failure_and_no_kill(failing, collector):
    failing.plant("raise_in", "transformer.h.2.attn")
    with contextlib.suppress(httpx.TransportError):  # An engine may end before it answers.
        assert failing.post(traffic.COMPLETE, prompt=PROMPT, request_id="doomed").is_server_error
    failing.ended()
    found = [one for one in asking.settled_issues(collector, "failing") if one["kind"] != "tensor"]
    assert [(one["title"], one["count"]) for one in found] == [
        ("RuntimeError: a planted failure", 1)
    ]
    assert asking.issue_of(collector, "failing", "doomed")["id"] == found[0]["id"]


def test_a_server_is_one_replica_whose_processes_have_roles(dying, collector):
    workers = asking.workers(collector, "dying")
    assert sorted(worker["role"] for worker in workers) == dying.roles()
    assert len({worker["name"] for worker in workers}) == len(workers)
    (replica,) = asking.command(collector, "replicas", "--service", "dying")["replicas"]
    assert {worker["replica"] for worker in workers} == {replica["id"]}
    assert sorted(replica["workers"]) == sorted(worker["id"] for worker in workers)
    assert (replica["health"], replica["reasons"]) == ("healthy", [])


def test_a_step_that_both_ranks_run_counts_once(dying, collector):
    request_id = dying.complete(PROMPT, max_tokens=5, ignore_eos=True)["id"]
    ranks = {rank["id"] for rank in asking.ranks(collector, "dying")}
    found = asking.request(collector, request_id, lambda found: ranks <= set(found["workers"]))
    assert (found["steps"], found["output_tokens"]) == (5, 5)


def test_the_death_of_one_rank_is_one_issue_with_that_rank_and_its_requests(dying, collector):
    (rank,) = (one for one in asking.ranks(collector, "dying") if one["rank"] == "1")
    dying.complete(PROMPT, request_id="finished")
    with dying.streaming(request_id="in-flight"):
        dying.kill(int(rank["pid"]))
        dying.ended()
    (issue,) = asking.settled_issues(collector, "dying")
    assert (issue["kind"], issue["count"]) == ("crash", 1)
    sample, *others = collector.api(f"issues/{issue['id']}")["samples"]
    assert {one["message"] for one in others} <= {sample["message"]}
    assert issue["workers"] == 1
    assert sample["worker"] == rank["id"]
    assert f"Process {rank['pid']} was rank 1 of the replica" in sample["message"]
    assert asking.issue_of(collector, "dying", "in-flight")["id"] == issue["id"]
    assert asking.issues(collector, "dying", request_id="finished") == []


@pytest.mark.slow  # It needs a server of its own.
def test_a_signal_for_all_processes_raises_nothing_with_no_spool(serve, collector):
    download(GPT)
    server = serve("stopping", GPT, ranks=2, env={"TENSORTAP_SPOOL_BYTES": "0"}).ready()
    with server.streaming():
        os.killpg(server.process.pid, signal.SIGTERM)  # as systemd does
        server.ended()
    assert asking.settled_titles(collector, "stopping") == []
