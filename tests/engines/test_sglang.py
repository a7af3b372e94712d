"""What is particular to SGLang: its ids, health probes, weight updates and processes."""

import json
import subprocess

import pytest

from tests.engines import asking, traffic
from tests.engines.models import BAD, poisoned_copy
from tests.engines.server import BIN, INSIDE, QUIET
from tests.engines.sglang_server import Server
from tests.support.collector import clean_environment, wait_for

KEY = "of-the-tests"


@pytest.fixture(scope="module")
def server(serve, small_model):
    # This makes SGLang retract a running request every few steps.
    env = {"SGLANG_TEST_RETRACT": "1"}
    return serve("own", small_model, f"--admin-api-key={KEY}", mode="layers", env=env).ready()


def test_a_health_check_is_nobodys_request(server, collector):
    assert server.is_healthy()
    asking.request(collector, server.complete("Hello")["id"])
    listed = json.dumps(collector.api("requests", service="own"))
    assert "HEALTH_CHECK" not in listed


def test_each_prompt_of_generate_has_the_id_and_numbers_that_it_was_told(server, collector):
    sampling = {"max_new_tokens": 16, "ignore_eos": True}
    texts = ["One", "Two and", "Three and so on"]
    answers = server.post("/generate", text=texts, sampling_params=sampling).json()
    told = [answer["meta_info"] for answer in answers]
    assert any(one["num_retractions"] for one in told)
    for one in told:
        found = asking.request(collector, one["id"], lambda found: found["steps"] >= 16)
        expected = one["prompt_tokens"], 16, one["num_retractions"]
        assert (found["input_tokens"], found["output_tokens"], found["preemptions"]) == expected
        waited = [stall for stall in found["stalls"] if stall["cause"] == "preempted"]
        assert one["num_retractions"] or not waited


def test_streamed_samples_are_each_found_by_the_id_of_their_chunks(server, collector):
    body = {"prompt": "Hello", "n": 2, "max_tokens": 3, "ignore_eos": True, "stream": True}
    lines = server.post(traffic.COMPLETE, **body).iter_lines()
    ids = {json.loads(line.partition(":")[2])["id"] for line in lines if "{" in line}
    assert [asking.request(collector, one)["output_tokens"] for one in ids] == [3, 3]


def test_an_update_of_the_weights_is_no_fault_and_a_later_change_is(server, collector, tmp_path):
    from safetensors.torch import load_file, save_file

    def digest():
        return asking.ranks(collector, "own")[0]["model"]["digest"]

    before = wait_for(digest)
    file = poisoned_copy(tmp_path / "tuned", layers=4) / "model.safetensors"
    weights = load_file(file)
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 1.5}, file)
    update = {"model_path": str(file.parent), "headers": {"Authorization": f"Bearer {KEY}"}}
    assert server.post("/update_weights_from_disk", **update).json()["success"]
    server.complete("Hello")
    wait_for(lambda: digest() not in ("", None, before))
    asking.caught_up(collector, "own")
    assert asking.titles(collector, "own") == []

    server.plant("scale_weight", "model.norm.weight", 1.01)
    server.complete("Hello")
    (title,) = wait_for(lambda: asking.titles(collector, "own"), timeout=180)
    assert "model.norm.weight" in title


def test_the_run_that_caches_a_prompt_for_its_samples_is_part_of_their_request(server, collector):
    request_id = server.complete(BAD, n=2, temperature=1, max_tokens=1)["id"]
    issue = asking.issue_of(collector, "own", request_id)
    samples = collector.api(f"issues/{issue['id']}")["samples"]
    assert {one for sample in samples for one in sample["request_ids"]} == {request_id}


def test_the_death_of_the_detokenizer_is_one_issue(server, collector):
    before = asking.titles(collector, "own")
    (victim,) = (one for one in asking.workers(collector, "own") if one["role"] == "detokenizer")
    server.kill(int(victim["pid"]))
    server.ended()
    (issue,) = (
        one for one in asking.settled_issues(collector, "own") if one["title"] not in before
    )
    assert (issue["kind"], issue["count"]) == ("crash", 1)
    assert collector.api(f"issues/{issue['id']}")["samples"][0]["worker"] == victim["id"]


def test_weights_that_cannot_be_loaded_are_one_issue(serve, collector, tmp_path):
    model = poisoned_copy(tmp_path / "broken", layers=1)
    (model / "model.safetensors").write_bytes(b"no weights")
    serve("broken", model).process.wait(300)
    (issue,) = asking.settled_issues(collector, "broken")
    assert (issue["kind"], issue["count"]) == ("error", 1)


def test_a_stop_during_the_start_raises_nothing(serve, small_model, collector):
    server = serve("early", small_model)
    # Any earlier, and the scheduler outlives its launcher and signals whichever process adopts it.
    wait_for(lambda: "Load weight begin" in server.output(), timeout=300)
    server.stop()
    assert asking.settled_titles(collector, "early") == []


def test_doctor_checks_the_installed_sglang():
    own = {"TENSORTAP_SGLANG": "1", "SGLANG_PLUGINS": "another", "RENAME": "sglang:run_batch"}
    env = clean_environment(**QUIET, **Server.ENVIRONMENT, **own, PYTHONPATH=str(INSIDE))
    command = [BIN / "tensortap", "doctor", "sglang", "--json"]
    result = subprocess.run(command, env=env, capture_output=True)
    left_out, moved = json.loads(result.stdout)["checks"]
    assert (left_out["status"], moved["status"]) == ("failed", "warning")
    assert "SGLANG_PLUGINS" in left_out["detail"]
    assert moved["detail"].startswith("request_ids")
