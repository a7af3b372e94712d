"""Servers with one rank: `off`, `layers`, and `strict`, which has both fail settings.

The order matters. On a CPU, a NaN that stays in a reused cache block spoils later requests, so
the tests that send one come late. The last tests end the servers.
"""

import itertools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensortap_proto import attributes as names
from tests.engines import asking, traffic
from tests.engines.models import BAD, POISON
from tests.engines.server import MAX_BATCH
from tests.support.collector import wait_for

BOTH = pytest.mark.parametrize("service", ["strict", "layers"])


@pytest.fixture(scope="module")
def servers(serve, small_model):
    failing = {"TENSORTAP_FAIL_REQUESTS": "1", "TENSORTAP_FAIL_HEALTH": "1"}
    started = {
        "off": serve("off", small_model, mode="0", fork=True),
        "strict": serve("strict", small_model, env=failing),
        "layers": serve("layers", small_model, mode="layers"),
    }
    return {name: server.ready() for name, server in started.items()}


def test_greedy_answers_are_the_same_with_the_plugin_off(servers, collector):
    def answers(server):
        prompts = ["The capital of France is", "def fibonacci(n):"]
        # One at a time: which prompts share a step is a race, and moves the last bits.
        choices = [server.complete(one, max_tokens=12, logprobs=1)["choices"][0] for one in prompts]
        return [(choice["text"], choice["logprobs"]["token_logprobs"]) for choice in choices]

    with ThreadPoolExecutor() as pool:  # A server's first steps are slow.
        expected, *others = pool.map(answers, servers.values())
    assert all(text for text, _ in expected)
    assert others == [expected, expected]
    assert asking.workers(collector, "off") == []
    servers["off"].close()


@pytest.mark.parametrize(("service", "layers"), [("strict", "off"), ("layers", "on")])
def test_a_worker_says_what_it_checks(servers, collector, small_model, service, layers):
    def digested():
        found = asking.ranks(collector, service)
        return found and found[0]["model"]["digest"] and found

    (worker,) = wait_for(digested)
    on = dict.fromkeys(["steps", "probes", "logits", "checksums", "canary"], "on")
    assert asking.checks(worker).items() >= (on | {"layers": layers}).items()
    for one in asking.workers(collector, service):
        assert "unavailable" not in asking.checks(one).values(), one["checks"]
    stored = (small_model / "model.safetensors").stat().st_size  # in 16 bits, and served in 32
    assert worker["model"]["bytes"] == pytest.approx(2 * stored, rel=0.001)


@BOTH
def test_a_clients_mistake_is_no_issue(servers, collector, service):
    traffic.make_mistakes(servers[service])
    asking.caught_up(collector, service)
    assert asking.titles(collector, service) == []


@BOTH
def test_a_healthy_request_has_its_steps_times_and_tokens(servers, collector, service):
    # No other prompt begins so, for an engine may cache even one token.
    answer = servers[service].complete("Today the sky is", max_tokens=5, ignore_eos=True)
    found = asking.request(collector, answer["id"], lambda found: found["steps"] >= 5)
    expected = {
        "outcome": "ok",
        "issues": [],
        "models": ["model"],
        "steps": 5,  # the prompt gives the first token
        "input_tokens": answer["usage"]["prompt_tokens"],
        "output_tokens": 5,
        "cached_tokens": 0,
        "preemptions": 0,
        "finish_reason": "length",
    }
    assert {name: found[name] for name in expected} == expected
    assert 0 <= found["queue_seconds"] < found["first_token_seconds"] < found["duration_seconds"]
    (rank,) = asking.ranks(collector, service)
    assert rank["id"] in found["workers"]


@pytest.mark.parametrize(
    ("prompt", "samples"), [("Hello", 3), (["Hello", "Good morning to you"], 1)], ids=str
)
def test_a_request_of_several_sequences_has_the_tokens_that_its_client_was_told(
    servers, collector, prompt, samples
):
    answer = servers["layers"].complete(prompt, n=samples, temperature=1, ignore_eos=True)
    told = answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]
    found = asking.request(collector, answer["id"], lambda one: one["output_tokens"] >= told[1])
    assert (found["input_tokens"], found["output_tokens"]) == told


def test_a_prompt_that_was_seen_before_has_cached_tokens(servers, collector):
    ids = [servers["layers"].complete(traffic.PROSE * 3, max_tokens=1)["id"] for _ in range(2)]
    first, second = (asking.request(collector, one) for one in ids)
    assert first["cached_tokens"] < 100 < second["cached_tokens"] < second["input_tokens"]


def test_a_request_that_its_client_left_is_aborted_and_no_issue(servers, collector):
    with servers["layers"].streaming(request_id="left-early"):
        pass
    found = asking.request(collector, "left-early")
    assert (found["finish_reason"], found["issues"]) == ("abort", [])


@pytest.mark.parametrize("ask", ["complete", "chat"])
def test_a_request_joins_its_callers_trace(servers, collector, ask):
    server, trace, caller = servers["layers"], uuid.uuid4().hex, "00f067aa0ba902b7"
    answer = getattr(server, ask)("Hello", headers={"traceparent": f"00-{trace}-{caller}-01"})
    assert asking.request(collector, answer["id"])["trace_ids"] == [trace]
    stored = wait_for(
        lambda: collector.client.get(f"/api/v1/traces/{trace}").json().get("resourceSpans")
    )
    (span,) = (span for one in stored for scope in one["scopeSpans"] for span in scope["spans"])
    assert (span["name"], span["parentSpanId"]) == (f"{server.NAME}.request", caller)


def test_a_traceparent_that_is_not_valid_is_ignored(servers, collector):
    answer = servers["layers"].complete("Hello", headers={"traceparent": "00-nonsense"})
    assert asking.request(collector, answer["id"])["outcome"] == "ok"


def test_steps_have_their_phase_queue_and_cache_use(servers, collector):
    server = servers["layers"]
    prompts = [f"{number} is a number that" for number in range(MAX_BATCH + 3)]
    request_id = server.complete(prompts, max_tokens=6, ignore_eos=True)["id"]

    def own_steps():
        steps = asking.spans(collector, "layers", f"{server.NAME}.step")
        own = list(itertools.dropwhile(lambda one: not is_first(one), steps))
        return len(own) >= 12 and own  # of two batches, one after the other

    def is_first(step):
        return request_id in step.get(names.STEP_NEW_REQUEST_IDS, ())

    steps = wait_for(own_steps)
    assert (steps[0][names.STEP_PHASE], steps[-1][names.STEP_PHASE]) == ("prefill", "decode")
    assert max(one[names.STEP_QUEUED] for one in steps) >= 3
    assert steps[-1][names.STEP_QUEUED] == 0
    used = [one[names.STEP_KV_CACHE_USAGE] for one in steps]
    assert 0 < used[-1] < max(used) < 1


def test_the_fail_settings_leave_sound_traffic_alone(servers, collector):
    server = servers["strict"]
    with ThreadPoolExecutor(4) as pool:
        sent = [
            pool.submit(traffic.send, server, seed, shared_prefix=False, longest=6)
            for seed in range(30)
        ]
    assert [one.exception() for one in sent] == [None] * 30
    assert server.is_healthy()
    asking.caught_up(collector, "strict")
    assert asking.titles(collector, "strict") == []


@BOTH
def test_the_cut_model_is_found_to_be_garbage_with_no_peer(servers, collector, service):
    wait_for(lambda: asking.titles(collector, service, known=True) == [asking.GUESSING], timeout=60)


def test_health_fails_while_every_output_is_nan_only_with_its_setting(servers):
    both, numbers = [servers["strict"], servers["layers"]], itertools.count()

    def health_after_a_request():
        prompt = f"{next(numbers)} is the number"
        statuses = [
            one.post(traffic.COMPLETE, prompt=prompt, max_tokens=2).status_code for one in both
        ]
        assert statuses == [500, 200]
        time.sleep(0.2)
        return [one.is_healthy() for one in both]

    for server in both:  # No cache holds what comes of the last layer's second half.
        server.plant("scale_output", "model.layers.3.mlp", "nan")
    try:
        assert health_after_a_request() == [True, True]  # One request may be to blame itself.
        wait_for(lambda: health_after_a_request() == [False, True], timeout=60)
    finally:
        for server in both:
            server.plant("remove_hooks")
    assert servers["strict"].complete("The sky is")["choices"][0]["text"]
    wait_for(servers["strict"].is_healthy)


def test_only_the_request_whose_output_is_nan_is_failed(servers, collector):
    server = servers["strict"]
    with server.streaming(max_tokens=40) as lines:
        guilty = server.post(traffic.COMPLETE, prompt=BAD, max_tokens=4, request_id="guilty")
        innocent = server.finish(lines)
    assert (guilty.status_code, innocent["choices"][0]["finish_reason"]) == (500, "length")
    assert asking.issue_of(collector, "strict", "guilty")["title"] == f"NaN in {server.OUTPUT}"
    found = asking.request(collector, "guilty")
    assert (found["outcome"], found["finish_reason"]) == ("failed", "error")
    assert asking.request(collector, innocent["id"])["outcome"] == "ok"


def test_a_stream_whose_output_is_nan_ends_in_an_error(servers, collector):
    server = servers["strict"]
    answer = server.post(traffic.COMPLETE, prompt=BAD, max_tokens=50, stream=True)
    assert answer.status_code == 500 or "error" in server.finish(answer.iter_lines())
    assert server.is_healthy()
    asking.caught_up(collector, "strict")
    assert {issue["kind"] for issue in asking.issues(collector, "strict")} == {"tensor"}


def test_no_later_request_is_failed_for_a_nan_that_another_left_in_the_cache(servers):
    server = servers["strict"]
    for number in range(3):
        assert server.post(traffic.COMPLETE, prompt=f"{number} {BAD} {BAD}").status_code == 500
        assert server.complete(f"{number} +")["choices"][0]["text"]


def test_a_nan_names_its_layer_and_only_its_request(servers, collector):
    server = servers["layers"]
    with server.streaming(max_tokens=40) as lines:
        guilty = server.complete(f"Look, a{POISON}", max_tokens=1)["id"]
        innocent = server.finish(lines)["id"]
    asking.issue_of(collector, "layers", guilty)
    (issue,) = asking.command(collector, "issues", "--request", guilty)["issues"]
    # The closer look that an earlier NaN began may still be on, and see the source itself.
    assert issue["title"] in ("NaN in model.layers.0", "NaN in model.embed_tokens")
    assert asking.issues(collector, "layers", request_id=innocent) == []
    assert "watch(" not in server.output()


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
    if own and got != sent and not servers["layers"].KEEPS_OWN_ID:
        got = None
    for request_id in filter(None, [got, sent]):
        found = wait_for(lambda: asking.issues(collector, "layers", request_id=request_id))  # noqa: B023
        for issue in found:
            for sample in collector.api(f"issues/{issue['id']}")["samples"]:
                assert len(set(sample["request_ids"])) == len(sample["request_ids"])


def test_a_normal_stop_raises_nothing_and_keeps_the_workers_steps(servers, collector):
    before = asking.titles(collector, "strict")
    with servers["strict"].streaming(max_tokens=60):  # An engine may first finish it.
        assert servers["strict"].stop() == servers["strict"].STOP_STATUS
    assert asking.settled_titles(collector, "strict") == before
    assert {worker["state"] for worker in asking.workers(collector, "strict")} == {"left"}
    (worker,) = asking.ranks(collector, "strict")
    assert worker["model"]["name"] == "model"
    assert worker["heartbeat"]["steps"] > 12


def test_the_death_of_the_only_rank_is_one_issue(servers, collector):
    server, before = servers["layers"], asking.titles(collector, "layers")
    (rank,) = asking.ranks(collector, "layers")
    with server.streaming(request_id="in-flight"):
        server.kill(int(rank["pid"]))
        server.ended()
    (issue,) = (
        one for one in asking.settled_issues(collector, "layers") if one["title"] not in before
    )
    assert (issue["kind"], issue["count"]) == ("crash", 1)
    assert collector.api(f"issues/{issue['id']}")["samples"][0]["worker"] == rank["id"]
    assert issue["id"] in [
        one["id"] for one in asking.issues(collector, "layers", request_id="in-flight")
    ]
