"""SGLang's canary, in a server with one rank and in one with two. The tests spoil it by steps."""

import shutil

import pytest

from tests.engines import asking, models
from tests.support.collector import wait_for

KEY = "of-the-tests"
ADMIN = {"Authorization": f"Bearer {KEY}"}
PROMPT = "The old lighthouse keeper"

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module", params=[1, 2])
def service(request):
    return f"canary-{request.param}"


@pytest.fixture(scope="module")
def server(serve, service):
    options = "--enable-metrics", f"--admin-api-key={KEY}"
    model, ranks = models.download(models.GPT), int(service[-1])
    started = serve(service, model, *options, mode="layers", ranks=ranks)
    yield started.ready()
    started.close()


def canaries(collector, service):
    return [rank["model"]["canary"] or {"runs": 0} for rank in asking.ranks(collector, service)]


def generate(server, tokens=4, **fields):
    sampling = {"max_new_tokens": tokens, "temperature": 0}
    body = {"text": PROMPT, "return_logprob": True, "sampling_params": sampling} | fields
    return server.post("/generate", **body).raise_for_status().json()["meta_info"]


def amid_a_round(server, collector, service, **fields):
    """The answer to a request, after whose first step each rank runs the canary."""
    before = max(one["runs"] for one in canaries(collector, service))
    server.plant("hasten_canary")
    answer = generate(server, **fields)
    wait_for(lambda: all(one["runs"] > before for one in canaries(collector, service)), timeout=120)
    return answer


def test_its_loss_is_what_a_client_gets_and_it_leaves_nothing_cached(server, collector, service):
    from tensortap.tensors.canary.text import LENGTH, TEXT

    wait_for(lambda: all(one["runs"] for one in canaries(collector, service)))
    assert generate(server, 1, text=TEXT)["cached_tokens"] <= 1  # SGLang's warm-up begins alike.
    told = generate(server, 1, text=TEXT, logprob_start_len=0)["input_token_logprobs"][1:LENGTH]
    loss = -sum(one[0] for one in told) / len(told)
    found = [(one["loss"], one["layers"]) for one in canaries(collector, service)]
    assert found == [(pytest.approx(loss, abs=1e-4), 6)] * server.ranks


def test_a_round_changes_no_answer_or_count_and_raises_nothing(server, collector, service):
    def tokens():
        """That the scheduler has counted in prefills."""
        lines = server.client.get("/metrics", headers=ADMIN).text.splitlines()
        counter = [one for one in lines if one.startswith("sglang:realtime_tokens_total{")]
        return max(float(one.split()[-1]) for one in counter if '"prefill_compute"' in one)

    def flush():
        return server.client.post("/flush_cache", params={"timeout": 60}, headers=ADMIN).is_success

    assert flush()  # A cached prefix moves the last bits.
    expected = generate(server)
    assert flush()
    before = tokens()
    # A client may use the canary's own name. The two servers share a collector, so only one does.
    request_id = "tensortap.canary" if server.ranks == 1 else "amid-a-round"
    answer = amid_a_round(server, collector, service, rid=request_id)
    assert answer["output_token_logprobs"] == expected["output_token_logprobs"]
    assert tokens() - before == answer["prompt_tokens"]
    assert flush()
    page = asking.request(collector, request_id, lambda found: found["steps"] >= 4)
    assert page["steps"] == 4
    asking.caught_up(collector, service)
    assert asking.titles(collector, service) == []


def test_an_answers_page_has_its_shape_and_entropy(server, collector, service):
    request_id = generate(server, 12)["id"]
    ranks = {one["id"] for one in asking.ranks(collector, service)}  # Only one has the entropy.

    def is_whole(found):
        return found["steps"] >= 12 and ranks <= set(found["workers"])

    page = asking.request(collector, request_id, is_whole)
    assert (page["answer"]["shape"], page["answer"]["excused"]) == ("short", False)
    assert 0 < page["answer"]["entropy"] < 11  # that of guessing


def test_a_small_fault_in_one_layer_is_named(server, collector, service):
    server.plant("scale_output", "transformer.h.3.mlp", 1.05)
    amid_a_round(server, collector, service, tokens=1)
    server.plant("remove_hooks")
    (issue,) = wait_for(lambda: asking.issues(collector, service), timeout=60)
    assert issue["title"] == "Canary of model differs from its first run, first in transformer.h.3"


def test_an_update_to_garbage_weights_is_an_issue(server, collector, service, tmp_path):
    from safetensors.torch import load_file, save_file

    before = asking.titles(collector, service)
    model = shutil.copytree(models.download(models.GPT), tmp_path / "garbage")
    weights = load_file(model / "model.safetensors")
    flipped = {name: one.flip(0) for name, one in weights.items() if ".mlp." in name}
    save_file(weights | flipped, model / "model.safetensors")
    update = server.post("/update_weights_from_disk", model_path=str(model), headers=ADMIN)
    assert update.json()["success"]
    server.plant("hasten_canary")
    generate(server, 1)
    added = wait_for(lambda: set(asking.titles(collector, service)) - set(before), timeout=120)
    assert added == {asking.GUESSING}


def test_the_server_outlives_a_canary_that_raises(server, collector, service):
    def states():
        return {asking.checks(rank)["canary"] for rank in asking.ranks(collector, service)}

    before = asking.titles(collector, service)
    server.plant("fail_canary", "transformer.h.2.attn")
    server.plant("hasten_canary")
    generate(server)
    wait_for(lambda: states() == {"unavailable"}, timeout=120)
    assert generate(server)["completion_tokens"] == 4
    assert server.is_healthy()  # When it is idle, SGLang checks its pools for leaks.
    assert asking.titles(collector, service) == before
