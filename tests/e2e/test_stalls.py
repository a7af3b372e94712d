"""Real processes show each cause of slowness that a CPU can show, and no other is named."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tensortap_collector.analyze import causes
from tensortap_collector.analyze.step_times import all_windows
from tensortap_proto.fleet_pb2 import StepTimes
from tests.support.collector import WITH_SLOW, clean_environment, running_collector

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("stalling.py")
CASES = {
    "sound": None,
    "more_work": None,
    "sleeping": None,
    "polling_beside_native_work": None,
    "collecting": "gc",
    "compiling": "compilation",
    "compiling_kernels": "compilation",
    "gil": "gil",
    "gil_in_long_holds": "gil",
    "starved": "cpu_starved",
}


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


def run(collector, cases, before=(), **variables):
    done = subprocess.run(
        [*before, sys.executable, WORKER, *cases],
        env=clean_environment(OTEL_EXPORTER_OTLP_ENDPOINT=collector.grpc, **variables),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "error of its own" not in done.stderr
    found = json.loads(done.stdout)
    return {case: StepTimes.FromString(bytes.fromhex(found[case])) for case in cases}


@pytest.fixture(scope="module")
def times(collector):
    return run(collector, CASES)


def named(times, case):
    found = causes.explain(all_windows(times[case]), all_windows(times["sound"]))
    print(case, *(one.sentence for one in found), sep="\n")
    return {one.cause for one in found}


def met(collector, request_id):
    return {one["cause"] for one in collector.api(f"requests/{request_id}")["stalls"]}


@pytest.mark.parametrize(("case", "cause"), CASES.items())
def test_the_cause_is_named_and_is_on_the_requests_page(times, collector, case, cause):
    # On a busy machine any case may truly be starved too.
    assert named(times, case) - ({"cpu_starved"} - {cause}) == {cause} - {None}, times[case]
    assert not cause or cause in met(collector, case)


def test_the_stacks_show_the_slow_code_and_who_holds_the_gil(times):
    assert "in sleeping.<locals>.<lambda>" in causes.stacks(times["sleeping"])
    assert "Thread tokenizer, the busiest" in causes.stacks(times["gil"])
    assert "tokenizer" not in causes.stacks(times["polling_beside_native_work"])


def test_a_replica_that_was_always_slow_has_an_issue_with_the_cause_and_the_stack():
    with running_collector(env=WITH_SLOW) as collector, contextlib.ExitStack() as stack:
        for case in ("sound", "collecting"):
            own = {"OTEL_RESOURCE_ATTRIBUTES": f"service.instance.id={case}"}
            env = clean_environment(OTEL_EXPORTER_OTLP_ENDPOINT=collector.grpc, **own)
            worker = subprocess.Popen([sys.executable, WORKER, "serve", case], env=env)
            stack.enter_context(worker)
            stack.callback(worker.terminate)
        deadline = time.monotonic() + 200
        while not (issues := collector.api("issues", kind="slow")["issues"]):
            assert time.monotonic() < deadline
            time.sleep(1)
        sample = collector.api(f"issues/{issues[0]['id']}")["samples"][0]
    print(issues[0]["title"], sample["message"], sample["stack"], sep="\n")
    assert sample["worker"] == "collecting"
    assert "of their time to garbage collection" in sample["message"]
    assert "e2e/stalling.py" in sample["stack"]


@pytest.fixture
def cgroup():
    """A new group of cgroup v1's CPU controller, within this process's own."""
    groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((path for _, names, path in groups if "cpu" in names.split(",")), None)
    if own is None:
        pytest.skip("cgroup v1 has no CPU controller here")
    path = Path(f"/sys/fs/cgroup/cpu{own}", f"tensortap-test-{os.getpid()}")
    try:
        path.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        (path / "cpu.cfs_period_us").write_text("20000")
        yield path
    finally:
        path.rmdir()


def test_a_cgroups_limit_is_told_from_a_busy_cpu(collector, cgroup):
    join = ["sh", "-c", 'echo $$ > "$OWN_CGROUP/cgroup.procs" && exec "$@"', "sh"]
    times = run(collector, ["sound", "throttled"], join, OWN_CGROUP=str(cgroup))
    assert named(times, "throttled") == {"cpu_throttled"}
    assert "cpu_throttled" in met(collector, "throttled")
