"""Requests, from a real agent through a real collector to the API and the command line."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tests.support.collector import clean_environment, running_collector


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


def run_worker(collector, body, *, status=0):
    """Runs `body` with no trace sampled, and returns the JSON that it prints."""
    head = "import contextlib, json, os, time, tensortap as tap\n"
    head += f"tap.init(service='llm', endpoint='{collector.grpc}')\n"
    variables = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}
    done = subprocess.run(
        [sys.executable, "-c", head + body],
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout or "null")


def cli(collector, *arguments, status=0):
    result = CliRunner().invoke(app, [*arguments, "--url", collector.url])
    assert result.exit_code == status, result.output
    return result.output


def test_a_healthy_request_is_answered_though_its_trace_was_not_sampled(collector):
    run_worker(
        collector,
        """
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
watch = tap.watch(model, name="tiny")
with tap.event("session", "generate", request_id="../a b") as event:
    tap.Logger("server").warning("nearly full")
    for ids in (["../a b"], ["../a b", "other"], ["../a b", "other"]):
        with watch.step(ids):
            model(torch.ones(len(ids), 2))
        tap.flush(30)
    event.set_attribute("gen_ai.usage.output_tokens", 3)
""",
    )
    found = json.loads(cli(collector, "request", "../a b", "--json"))
    assert (found["outcome"], found["steps"], found["output_tokens"]) == ("ok", 3, 3)
    assert (found["models"], found["batch_size"]["max"]) == (["tiny"], 2)
    assert [one["message"] for one in found["logs"]] == ["nearly full"]
    assert "ok: It has ended, and met no failure." in cli(collector, "request", "../a b")
    other = collector.api("requests/other")
    assert (other["outcome"], other["steps"]) == ("ok", 2)
    assert "../a b" in cli(collector, "requests", "--sort", "slowest", "--since", "1h")
    assert "../a b" not in cli(collector, "requests", "--failed")
    assert "no request with this id" in cli(collector, "request", "..", status=4)


@pytest.mark.parametrize("shared", [True, False], ids=["one exception", "a storm"])
def test_each_failed_request_is_found_with_its_own_trace(collector, shared):
    traces = run_worker(
        collector,
        f"""
traces, error = {{}}, KeyError("one for all")
for number in range(1000):
    name = f"{shared}-{{number}}"
    with contextlib.suppress(Exception), tap.event("session", "generate", request_id=name):
        traces[name] = tap.traceparent().split("-")[1]
        raise error.with_traceback(None) if {shared} else ValueError("one each")
print(json.dumps(traces))
""",
    )
    for name in [*traces][::37]:
        found = collector.api(f"requests/{name}")
        assert (found["outcome"], found["trace_ids"]) == ("failed", [traces[name]])
        (issue,) = found["issues"]
        assert issue["request"]["trace_id"] == traces[name]
    assert (issue["count"], issue["requests"]) == (1 if shared else 1000, 1000)
    assert issue["title"] in cli(collector, "request", name)
    assert "1,000 requests" in cli(collector, "issues", issue["id"])


def test_a_request_shows_the_stalls_that_it_met(collector):
    body = """
import gc
with tap.event("session", "generate", request_id="stalled"):
    end = time.thread_time() + 0.2
    while time.thread_time() < end:
        gc.collect()
"""
    run_worker(collector, body)
    found = collector.api("requests/stalled")
    (stall,) = found["stalls"]
    assert (stall["worker"], stall["cause"]) == (found["workers"][0], "gc")
    assert 0.1 < stall["seconds"] <= found["duration_seconds"]
    assert "garbage collection" in cli(collector, "request", "stalled")
    assert "garbage collection" in collector.client.get("/requests/stalled").text


def test_a_request_whose_worker_is_killed_is_never_called_ok(collector):
    body = """
with tap.event("session", "generate", request_id="cut-short"):
    tap.flush(30)
    os.kill(os.getpid(), 9)
"""
    run_worker(collector, body, status=-9)
    found = collector.api("requests/cut-short")
    assert found["outcome"] in ("running", "interrupted")


def test_a_request_that_is_open_at_exit_is_interrupted(collector):
    run_worker(collector, "open_event = tap.begin('session', 'generate', request_id='left-open')")
    assert collector.api("requests/left-open")["outcome"] == "interrupted"
    assert "left-open" in cli(collector, "requests", "--outcome", "interrupted")
