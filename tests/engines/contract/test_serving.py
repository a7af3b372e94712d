"""One worker in each mode, beside a server with the plugin off. The last tests end the servers."""

import json
import uuid

import httpx
import pytest

from tests.engines import asking, traffic
from tests.engines.models import BAD, POISON
from tests.support.collector import wait_for


@pytest.fixture(scope="module")
def servers(serve, small_model):
    modes = {"off": "0", "outputs": "1", "layers": "layers"}
    started = {name: serve(name, small_model, mode=mode) for name, mode in modes.items()}
    return {name: server.ready() for name, server in started.items()}


def test_greedy_answers_are_the_same_with_the_plugin_off(servers, collector):
    def answers(server):
        prompts = ["The capital of France is", "def fibonacci(n):"]
        # One at a time: which prompts share a step is a race, and moves the last bits.
        choices = [server.complete(one, max_tokens=12, logprobs=1)["choices"][0] for one in prompts]
        return [(choice["text"], choice["logprobs"]["token_logprobs"]) for choice in choices]

    expected = answers(servers["off"])
    assert all(text for text, _ in expected)
    assert answers(servers["outputs"]) == answers(servers["layers"]) == expected
    assert asking.workers(collector, "off") == []
    servers["off"].close()


@pytest.mark.parametrize(("service", "layers"), [("outputs", "off"), ("layers", "on")])
def test_a_worker_says_what_it_checks(servers, collector, small_model, service, layers):
    def digested():
        found = asking.ranks(collector, service)
        return found and found[0]["model"]["digest"] and found

    (worker,) = wait_for(digested)
    on = dict.fromkeys(["steps", "probes", "logits", "checksums"], "on")
    assert asking.checks(worker) == on | {"layers": layers}
    stored = (small_model / "model.safetensors").stat().st_size  # in 16 bits, and served in 32
    assert worker["model"]["bytes"] == pytest.approx(2 * stored, rel=0.001)
    assert len(asking.workers(collector, service)) == len(servers[service].roles())


@pytest.mark.parametrize("service", ["outputs", "layers"])
def test_a_clients_mistake_is_no_issue(servers, collector, service):
    traffic.make_mistakes(servers[service])
    asking.caught_up(collector, service)
    assert asking.titles(collector, service) == []


@pytest.mark.parametrize("service", ["outputs", "layers"])
def test_a_healthy_request_is_found_with_its_steps(servers, collector, service):
    """Before any NaN: on a CPU, one that stays in a reused cache block spoils later requests."""
    request_id = servers[service].complete("The sky is", max_tokens=5, ignore_eos=True)["id"]

    def whole():
        answer = collector.client.get(f"/api/v1/requests/{request_id}")
        return answer.is_success and answer.json()["steps"] >= 5 and answer.json()

    found = wait_for(whole)
    (worker,) = asking.ranks(collector, service)
    assert found["steps"] == 5  # the prompt gives the first token
    assert worker["id"] in found["workers"]
    assert found["issues"] == []


def test_a_nan_names_its_layer_and_only_its_request(servers, collector):
    with servers["layers"].streaming(max_tokens=40) as lines:
        guilty = servers["layers"].complete(f"Look, a{POISON}", max_tokens=1)["id"]
        innocent = json.loads([line for line in lines if "{" in line][-1].partition(":")[2])["id"]
    wait_for(lambda: asking.issues(collector, "layers", request_id=guilty))
    (issue,) = asking.command(collector, "issues", "--request", guilty)["issues"]
    assert issue["title"] == "NaN in model.layers.0"
    assert asking.issues(collector, "layers", request_id=innocent) == []
    assert "watch(" not in servers["layers"].output()


ASKS = {
    "completion": lambda server, **own: server.complete(BAD, **own),
    "prompts": lambda server, **own: server.complete(["Fine", BAD, BAD + "."], **own),
    "samples": lambda server, **own: server.complete(BAD, n=2, temperature=1, **own),
    "chat": lambda server, **own: server.chat(BAD, **own),
    "chat samples": lambda server, **own: server.chat(BAD, n=2, temperature=1, **own),
}


@pytest.mark.parametrize("own", [False, True], ids=["servers id", "own id"])
@pytest.mark.parametrize("ask", ASKS)
def test_the_id_that_a_client_has_finds_its_issue(servers, collector, ask, own):
    sent = f"order-{uuid.uuid4()}-7" if own else None
    got = ASKS[ask](servers["layers"], request_id=sent)["id"]
    for request_id in filter(None, [got, sent]):
        found = wait_for(lambda: asking.issues(collector, "layers", request_id=request_id))  # noqa: B023
        for issue in found:
            for sample in collector.api(f"issues/{issue['id']}")["samples"]:
                assert len(set(sample["request_ids"])) == len(sample["request_ids"])


def test_a_normal_stop_raises_nothing_and_keeps_the_workers_steps(servers, collector):
    before = asking.titles(collector, "outputs")
    with servers["outputs"].streaming():
        assert servers["outputs"].stop() == servers["outputs"].STOP_STATUS
    assert asking.settled_titles(collector, "outputs") == before
    assert {worker["state"] for worker in asking.workers(collector, "outputs")} == {"left"}
    (worker,) = asking.ranks(collector, "outputs")
    assert worker["model"]["name"] == "model"
    assert worker["heartbeat"]["steps"] > 12


def test_a_killed_engine_core_is_reported(servers, collector):
    (rank,) = asking.ranks(collector, "layers")
    servers["layers"].kill(int(rank["pid"]))
    servers["layers"].ended()
    found = asking.settled_titles(collector, "layers")
    assert any("killed" in title or "vanished" in title for title in found), found


def test_a_hang_in_the_forward_pass_is_stuck_and_names_its_request(serve, small_model, collector):
    env = {"TENSORTAP_STUCK_STEP": "10000"}
    server = serve("hang", small_model, env=env).ready()
    server.plant("stall_in", "model.layers.1")
    with pytest.raises(httpx.ReadTimeout):
        server.complete("Hello", request_id="hung", timeout=12)
    (issue,) = wait_for(lambda: asking.issues(collector, "hang", request_id="hung"))
    assert issue["title"].startswith("A step of model is stuck: it has not ended")
    assert "faults.py" in json.dumps(collector.api(f"issues/{issue['id']}"))
    server.close()
