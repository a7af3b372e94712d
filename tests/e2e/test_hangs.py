"""Real Gloo ranks and lone workers that hang, with the default limits and heartbeats."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tensortap_proto import attributes as names
from tests.support.collector import clean_environment, running_collector, wait_for
from tests.support.otlp_sink import Sink, attributes

pytestmark = pytest.mark.slow

WORKERS = """
import ctypes, multiprocessing, os, signal, sys, time
import torch, torch.distributed as dist
import tensortap as tap

folder, plain = sys.argv[1:]

def read_gate(libc):
    libc.read(os.open(f"{folder}/gate", os.O_RDWR), ctypes.create_string_buffer(1), 1)

def lose_the_way():
    read_gate(ctypes.CDLL(None))

def hold_the_gil():
    read_gate(ctypes.PyDLL(None))

def serve(service, rank, ranks):
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/{service}", rank=rank, world_size=ranks)
    tap.init(service=service, endpoint=plain if service == "plain" else None)
    model = torch.nn.Linear(4, 4).requires_grad_(False)
    watch = tap.watch(model, name="m")
    for step in range(32):
        if step == 29:
            ready.wait()
        is_culprit = step == 30 and rank == ranks - 1
        if is_culprit and service == "behind":
            lose_the_way()
        if (step, service, rank) == (30, "gil", 0):
            time.sleep(8)  # A loaded machine is slow to start the process that speaks for rank 1.
        with watch.step([f"a-{step}", f"b-{step}"]):
            output = model(torch.ones(2, 4))
            if is_culprit and service == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            if is_culprit and service in ("gil", "lone", "plain"):
                hold_the_gil()
            if (is_culprit and service == "elsewhere") or (step == 30 and service == "same"):
                lose_the_way()
            if ranks > 1:
                dist.all_reduce(output)
    time.sleep(300)

torch.set_num_threads(1)
fork = multiprocessing.get_context("fork")
jobs = dict(stopped=2, behind=2, elsewhere=2, gil=2, same=2, lone=1, plain=1)
ready = fork.Barrier(sum(jobs.values()))
for service, ranks in jobs.items():
    for rank in range(ranks):
        fork.Process(target=serve, args=[service, rank, ranks]).start()
"""
SERVICES = ("stopped", "behind", "elsewhere", "gil", "same", "lone")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    os.mkfifo((made := tmp_path_factory.mktemp("hangs")) / "gate")
    return made


@pytest.fixture(scope="module")
def plain():
    with Sink() as sink:
        yield sink


@pytest.fixture(scope="module")
def collector(folder, plain):
    (script := folder / "workers.py").write_text(WORKERS)
    with running_collector() as running:
        environment = clean_environment(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{running.grpc}",
            TENSORTAP_SPOOL_DIR=str(folder / "spool"),
            GLOO_SOCKET_IFNAME="lo",
        )
        del environment["TENSORTAP_STUCK_STEP_FLOOR"]
        command = [sys.executable, script, folder, plain.endpoint]
        with subprocess.Popen(command, env=environment, start_new_session=True) as jobs:
            try:
                yield running
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(jobs.pid, signal.SIGKILL)


def issue_of(collector, service):
    (issue,) = wait_for(lambda: collector.api("issues", service=service)["issues"], timeout=240)
    assert (issue["kind"], issue["count"]) == ("stuck", 1)
    assert issue["title"].startswith("A step of m is stuck: it has not ended")
    return collector.api(f"issues/{issue['id']}")


def named(issue):
    return sorted(one["value"] for one in issue["breakdowns"]["rank"]["values"])


@pytest.mark.parametrize(
    ("service", "said", "function"),
    [
        ("stopped", "Rank 1 is silent", "all_reduce"),
        ("behind", "Rank 1 is behind, between steps, in read_gate", "lose_the_way"),
        ("elsewhere", "Rank 1 is elsewhere in the code, in read_gate", "lose_the_way"),
        ("gil", "Rank 1 holds the GIL, in read_gate", "hold_the_gil"),
    ],
)
def test_only_the_rank_that_keeps_the_other_waiting_is_named(collector, service, said, function):
    issue = issue_of(collector, service)
    (sample,) = issue["samples"]
    assert (named(issue), issue["recovered_at"]) == (["1"], None)
    assert said in sample["message"]
    assert f"in {function}" in sample["stack"]
    assert sample["request_ids"] == ["a-30", "b-30"]


def test_ranks_in_the_same_place_are_not_blamed(collector):
    issue = issue_of(collector, "same")
    assert named(issue) == ["0", "1"]
    assert "All 2 ranks are in the same place, in read_gate" in issue["samples"][0]["message"]


def test_a_lone_worker_that_holds_the_gil_is_reported_with_its_stack(collector):
    (sample,) = issue_of(collector, "lone")["samples"]
    assert "holds the GIL" in sample["message"]
    assert "in hold_the_gil" in sample["stack"]
    assert sample["request_ids"] == ["a-30", "b-30"]


def test_that_report_needs_no_collector(collector, plain):
    (record,) = wait_for(
        lambda: [one for one in plain.logs if names.FINGERPRINT in attributes(one)]
    )
    assert attributes(record)[names.FINGERPRINT] == ["stuck", "m"]
    assert attributes(record)[names.LAST_STEPS]


def test_no_hung_worker_is_reported_again_and_every_issue_shows_its_recovery(collector, folder):
    (stopped,) = wait_for(lambda: collector.api("workers", state="vanished")["workers"], timeout=90)
    assert (stopped["service"], stopped["rank"]) == ("stopped", "1")
    os.kill(int(stopped["pid"]), signal.SIGCONT)
    (folder / "gate").write_bytes(bytes(64))
    for service in SERVICES:
        wait_for(lambda: issue_of(collector, service)["recovered_at"])  # noqa: B023
    wait_for(
        lambda: {one["health"] for one in collector.api("replicas")["replicas"]} == {"healthy"}
    )
    assert len(collector.api("issues")["issues"]) == len(SERVICES)
