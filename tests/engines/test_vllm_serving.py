"""One worker in each mode, beside a server with the plugin off. The last tests end the servers."""

import json
import subprocess
import uuid

import httpx
import pytest

from tests.engines import asking
from tests.engines.conftest import POISON
from tests.engines.traffic import MISTAKES
from tests.engines.vllm_server import BIN, ON_CPU, WORKER_IN_CORE
from tests.support.collector import clean_environment, wait_for
from tests.support.otlp_sink import Sink

BAD = f"I saw a{POISON} on the ice"


@pytest.fixture(scope="module")
def vllms_own_traces():
    with Sink() as sink:
        yield sink


@pytest.fixture(scope="module")
def servers(serve, small_model, vllms_own_traces):
    started = {
        "off": serve("off", small_model, mode="0", env=WORKER_IN_CORE),
        "outputs": serve(
            "outputs",
            small_model,
            f"--otlp-traces-endpoint={vllms_own_traces.endpoint}",
            "--log-error-stack",
            env=WORKER_IN_CORE | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"},
        ),
        "layers": serve("layers", small_model, mode="layers", env=WORKER_IN_CORE),
    }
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
    assert len(asking.workers(collector, service)) == 2  # with the front end


@pytest.mark.parametrize("service", ["outputs", "layers"])
def test_a_clients_mistake_is_no_issue(servers, collector, service):
    for path, body in MISTAKES:
        answer = servers[service].post(path, **body)
        assert 400 <= answer.status_code < 500 or answer.status_code == 501, (body, answer.text)
    servers[service].post("/v1/chat/completions", model="last", messages=[])

    def logged():
        return "last" in json.dumps(collector.api("logs", service=service, limit=1000)["logs"])

    wait_for(logged)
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


def test_with_fork_and_vllms_tracing_each_step_is_its_own_trace_here(
    servers, collector, vllms_own_traces
):
    traces = set()
    for _ in range(2):
        request_id = servers["outputs"].complete(BAD, max_tokens=1)["id"]
        (issue,) = wait_for(lambda: asking.issues(collector, "outputs", request_id=request_id))  # noqa: B023
        traces.add(issue["request"]["trace_id"])
    assert len(traces) == 2
    for trace in traces:
        wait_for(lambda: "vllm.step" in collector.client.get(f"/api/v1/traces/{trace}").text)  # noqa: B023
    wait_for(lambda: vllms_own_traces.named("llm_request"))
    assert vllms_own_traces.named("vllm.step") == []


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
        assert servers["outputs"].stop() == 0
    assert asking.settled_titles(collector, "outputs") == before
    assert {worker["state"] for worker in asking.workers(collector, "outputs")} == {"left"}
    (worker,) = asking.ranks(collector, "outputs")
    assert worker["model"]["name"] == "model"
    assert worker["heartbeat"]["steps"] > 12


def test_a_killed_engine_core_is_reported(servers, collector):
    servers["layers"].child("EngineCore").kill()
    servers["layers"].ended()
    found = asking.settled_titles(collector, "layers")
    assert any("killed" in title or "vanished" in title for title in found), found


def test_a_hang_in_the_forward_pass_is_stuck_and_names_its_request(serve, small_model, collector):
    env = WORKER_IN_CORE | {"TENSORTAP_STUCK_STEP": "10000"}
    server = serve("hang", small_model, env=env).ready()
    server.plant("stall_in", "model.layers.1")
    body = {"model": "model", "prompt": "Hello", "max_tokens": 2}
    with pytest.raises(httpx.ReadTimeout):
        server.client.post(
            "/v1/completions", json=body, headers={"X-Request-Id": "hung"}, timeout=12
        )
    (issue,) = wait_for(lambda: asking.issues(collector, "hang", request_id="hung"))
    assert issue["title"].startswith("A step of model is stuck: it has not ended")
    assert "in execute_model" in json.dumps(collector.api(f"issues/{issue['id']}"))
    server.close()


def test_doctor_checks_the_installed_vllm():
    env = clean_environment(**ON_CPU, TENSORTAP_VLLM="1", VLLM_PLUGINS="another")
    result = subprocess.run(
        [BIN / "tensortap", "doctor", "vllm", "--json"], env=env, capture_output=True
    )
    left_out, packed = json.loads(result.stdout)["checks"]
    assert (left_out["status"], packed["status"]) == ("failed", "warning")
    assert "VLLM_PLUGINS" in left_out["detail"]
    assert packed["detail"].startswith("checksums")
