"""What only vLLM has: a core that it forks, tracing of its own, and packed weights on a CPU."""

import collections
import json
import subprocess
from pathlib import Path

import pytest

from tests.engines import asking, traffic
from tests.engines.models import BAD
from tests.engines.server import BIN, MAX_BATCH, QUIET
from tests.engines.vllm_server import Server
from tests.support.collector import clean_environment, wait_for
from tests.support.otlp_sink import Sink

SECRET = "swordfish"  # No pattern would redact it.


@pytest.fixture(scope="module")
def vllms_own_traces():
    with Sink() as sink:
        yield sink


@pytest.fixture(scope="module")
def server(serve, small_model, vllms_own_traces):
    options = [f"--otlp-traces-endpoint={vllms_own_traces.endpoint}", "--log-error-stack"]
    options += ["--num-gpu-blocks-override=6"]  # of 128 tokens each
    options += [f"--api-key={SECRET}", f"--hf-token={SECRET}"]
    env = {"PACK_WEIGHTS": "1", "VLLM_API_KEY": SECRET}
    started = serve("forked", small_model, *options, env=env, fork=True)
    started.client.headers["Authorization"] = f"Bearer {SECRET}"
    return started.ready()


def test_vllms_metrics_count_a_client_and_not_the_canary(server, collector):
    def totals():
        found = collections.Counter()
        for line in server.client.get("/metrics").text.splitlines():
            if line.startswith("vllm:"):
                found[line.removeprefix("vllm:").partition("{")[0]] += float(line.split()[-1])
        return found["request_success_total"] and found

    wait_for(lambda: asking.canary_runs(collector, "forked"), timeout=120)
    usage = server.complete("Hello there", ignore_eos=True)["usage"]
    expected = {
        "request_success_total": 1,
        "prompt_tokens_total": usage["prompt_tokens"],
        "prefix_cache_queries_total": usage["prompt_tokens"],
        "generation_tokens_total": usage["completion_tokens"],
    }
    assert wait_for(totals).items() >= expected.items()


def test_a_rank_reports_vllms_flags_and_no_secret(server, collector):
    def settings():
        (rank,) = asking.ranks(collector, "forked")
        return collector.api("workers", worker=rank["id"])["workers"][0]["configuration"]

    assert wait_for(settings)["vllm.scheduler.max_num_seqs"] == str(MAX_BATCH)
    for worker in asking.workers(collector, "forked"):
        assert SECRET not in json.dumps(collector.api("workers", worker=worker["id"]))


def test_a_client_that_leaves_amid_a_round_is_aborted(server, collector):
    before = asking.canary_runs(collector, "forked")
    server.plant("hasten_canary")  # The round follows the request's first step.
    with server.streaming(request_id="left-early"):
        pass
    wait_for(lambda: asking.canary_runs(collector, "forked") != before)
    assert server.complete("Hello", ignore_eos=True)["usage"]["completion_tokens"] == 4
    assert asking.request(collector, "left-early")["finish_reason"] == "abort"


def test_packed_weights_show_as_partial_checksums(server, collector):
    def checksums():
        return [asking.checks(rank).get("checksums") for rank in asking.ranks(collector, "forked")]

    wait_for(lambda: checksums() == ["partial"])


def test_a_clients_mistake_is_no_issue_when_its_stack_is_logged(server, collector):
    traffic.make_mistakes(server)
    asking.caught_up(collector, "forked")
    assert asking.titles(collector, "forked") == []


def test_a_request_that_outgrows_the_cache_counts_its_preemptions(server, collector):
    prompts = [list(range(start, start + 120)) for start in range(100, 600, 120)]
    request_id = server.complete(prompts, max_tokens=16, ignore_eos=True)["id"]
    found = asking.request(collector, request_id, lambda found: found["output_tokens"] == 80)
    assert (found["outcome"], found["preemptions"] > 0) == ("ok", True)


def test_each_step_is_its_own_trace_and_stays_out_of_vllms(server, collector, vllms_own_traces):
    traces = set()
    for _ in range(2):
        issue = asking.issue_of(collector, "forked", server.complete(BAD, max_tokens=1)["id"])
        traces.add(issue["request"]["trace_id"])
    assert len(traces) == 2
    for trace in traces:
        wait_for(lambda: "vllm.step" in collector.client.get(f"/api/v1/traces/{trace}").text)  # noqa: B023
    wait_for(lambda: vllms_own_traces.named("llm_request"))
    assert vllms_own_traces.named("vllm.step") == []


def test_a_forked_core_stops_cleanly(server, collector):
    (rank,) = asking.ranks(collector, "forked")
    core, front_end = (
        Path(f"/proc/{pid}/auxv").read_bytes() for pid in (rank["pid"], server.process.pid)
    )
    assert core == front_end  # Only a fork keeps these addresses.
    before = asking.titles(collector, "forked")
    with server.streaming():
        assert server.stop() == 0
    assert asking.settled_titles(collector, "forked") == before


def test_doctor_checks_the_installed_vllm():
    env = clean_environment(
        **QUIET | Server.ENVIRONMENT, TENSORTAP_VLLM="1", VLLM_PLUGINS="another"
    )
    result = subprocess.run(
        [BIN / "tensortap", "doctor", "vllm", "--json"], env=env, capture_output=True
    )
    left_out, packed = json.loads(result.stdout)["checks"]
    assert (left_out["status"], packed["status"]) == ("failed", "warning")
    assert "VLLM_PLUGINS" in left_out["detail"]
    assert packed["detail"].startswith("checksums")
