"""The agent's evidence of stalls. tests/e2e/test_stalls.py has real processes that stall."""

import gc
import os
import random
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import ModuleType, SimpleNamespace

import pytest

from tensortap._base import clock, redaction, scheduling
from tensortap._base.clock import now_ns
from tensortap._base.scheduling import ThreadTimes, Throttling
from tensortap._core import stalls
from tensortap._core.stalls import Monitor, Timeline, monitor
from tensortap._core.step import Step
from tensortap.integrations.process.stalls import Compilation, GarbageCollection
from tensortap.tensors.step_stacks import StepStacks
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import StepTimes
from tensortap_proto.stalls import CAUSES, REQUEST_STALL, Cause
from tests.agent.test_requests import SECOND, rig  # noqa: F401
from tests.support.memory import is_freed

MS = 10**6


def test_a_timeline_gives_what_fell_between_two_times():
    chance, timeline, lost, end = random.Random(0), Timeline(), [0.0] * 3000, 0
    for _ in range(100):
        start = end + chance.randint(0, 10)
        end, rate = start + chance.randint(1, 10), chance.random()
        timeline.add(start, end, rate * (end - start))
        timeline.add(start - 1, end, 1)  # Time is lost only once.
        lost[start:end] = [rate] * (end - start)
    for _ in range(200):
        start, end = sorted(chance.sample(range(1500), 2))
        assert timeline.between(start, end) == pytest.approx(sum(lost[start:end]))


def test_collections_are_timed_with_no_python_that_could_swallow_a_signals_exception():
    integration, calls, start = GarbageCollection(), [], now_ns()
    integration.install()
    others, profile = gc.callbacks[:-1], sys.getprofile()
    del gc.callbacks[:-1]
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        gc.callbacks[0]("start", {})
        gc.callbacks[0]("stop", {})
        sys.setprofile(profile)
        gc.collect(1)
    finally:
        sys.setprofile(profile)
        integration.uninstall()
        gc.callbacks[:0] = others
    monitor.settle()
    assert calls == []
    assert monitor.between(start, now_ns())[Cause.GC] > 0


def test_tritons_compilation_is_timed_once_the_program_has_imported_it(monkeypatch):
    class JITFunction:
        def _do_compile(self, key):
            return key

    module, original = ModuleType("triton.runtime.jit"), JITFunction._do_compile
    module.JITFunction = JITFunction
    monkeypatch.delitem(sys.modules, module.__name__, raising=False)
    integration = Compilation()
    integration.install()
    try:
        monkeypatch.setitem(sys.modules, module.__name__, module)
        start = monitor.begin_step()
        assert JITFunction()._do_compile("kernel") == "kernel"
        step = monitor.end_step(start)
    finally:
        integration.uninstall()
    monitor.settle()
    assert 0 < step.lost_ns[Cause.COMPILATION] <= step.wall_ns
    assert JITFunction._do_compile is original


@pytest.mark.parametrize(
    ("group", "mount", "stat"),
    [
        ("0::/pod/box", "/ {} rw - cgroup2 none rw", "nr_periods 9\nthrottled_usec 2"),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/all/pod/box\n0::/",
            "/all {} ro shared:9 - cgroup cgroup rw,cpu,cpuacct",
            "nr_throttled 9\nthrottled_time 2000",
        ),
    ],
    ids=["v2", "v1"],
)
def test_throttling_is_read_from_the_cgroup_and_those_above(tmp_path, group, mount, stat):
    assert Throttling(tmp_path).total_ns() == 0
    (tmp_path / "pod/box").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(group)
    mounts = f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 {mount.format(tmp_path)}\n"
    (tmp_path / "mountinfo").write_text(mounts)
    for folder in ("pod", "pod/box"):
        (tmp_path / folder / "cpu.stat").write_text(stat)
    assert Throttling(tmp_path).total_ns() == 4000


def lost_ms(monkeypatch, *, queued=0, sleeps=0, throttled=0, held=False, busy=0, collected=None):
    """Of a step that takes 100 ms, 10 of them on a CPU."""
    own = Monitor()
    own.throttling = SimpleNamespace(total_ns=lambda: throttled * MS)
    own.gil = SimpleNamespace(is_contended=lambda *_: held, busy_ns=lambda: {2: busy * MS})
    if collected:
        own.collections.append((collected, 50 * MS - clock.offset_ns, 40 * MS))
    with monkeypatch.context() as patch:
        end = ThreadTimes(1, 100 * MS, 10 * MS, queued * MS, sleeps)
        patch.setattr(stalls.scheduling, "own_times", lambda: end)
        step = own.end_step(ThreadTimes(1, 0, 0, 0, 0))
    own.settle()
    return {cause: round(ns / MS) for cause, ns in step.lost_ns.items() if ns}


@pytest.mark.parametrize(
    ("seen", "lost"),
    [
        ({"queued": 90}, {"cpu_starved": 90}),
        ({"queued": 90, "throttled": 400}, {"cpu_throttled": 90}),
        ({"queued": 90, "throttled": 10}, {"cpu_throttled": 10, "cpu_starved": 80}),
        ({"throttled": 400}, {}),
        ({"sleeps": 30, "held": True, "busy": 100}, {"gil": 90}),
        ({"sleeps": 30, "held": True, "busy": 5}, {"gil": 5}),
        ({"sleeps": 2, "held": True, "busy": 100}, {"gil": 11}),  # It mostly awaited a device.
        ({"sleeps": 30, "busy": 100}, {}),  # The busy thread had let the GIL go.
        ({"collected": 1}, {"gc": 40}),
        ({"collected": 2}, {}),
        ({"collected": 2, "sleeps": 30, "held": True, "busy": 100}, {"gc": 40, "gil": 50}),
    ],
)
def test_a_steps_time_goes_only_to_what_held_it_up(monkeypatch, seen, lost):
    assert lost_ms(monkeypatch, **seen) == lost


def test_a_request_has_the_stalls_of_its_time_once(rig, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tensortap._core.requests.monitor", own := Monitor())
    rig.step("early")
    rig.step("met")
    rig.now += SECOND
    own.collections.append((1, rig.now - clock.offset_ns, 300 * MS))
    rig.step("met")
    rig.recorder.release()
    rig.recorder.add_resumed(Step(resumed=["met"], start_ns=rig.now + 2 * SECOND))
    rig.now += 2 * SECOND
    rig.step("met", "late")
    rig.recorder.release(final=True)
    assert [
        (span.attributes[names.REQUESTS_IDS][row], CAUSES[cause], micros)
        for span in rig.spans
        for row, cause, micros in REQUEST_STALL.iter_unpack(span.attributes[names.REQUESTS_STALLS])
    ] == [("met", "gc", 300_000), ("met", "preempted", 2_000_000)]


def test_a_threads_file_is_closed_with_it_but_never_one_that_took_its_number(tmp_path):
    before = set(scheduling._kept)

    def run(*, closes):
        scheduling.own_times()
        (file,) = scheduling._kept - before
        if closes:
            with (tmp_path / "own").open("w") as own:
                os.dup2(own.fileno(), file)
            assert scheduling._last.file.read()[0] > 0
        return file

    for closes in (False, True):
        with ThreadPoolExecutor(1) as pool:
            file = pool.submit(run, closes=closes).result()
        assert os.path.exists(f"/proc/self/fd/{file}") == closes
    os.close(file)


@pytest.mark.usefixtures("_no_collections")
def test_stacks_are_bounded_and_redacted_and_keep_nothing_alive(monkeypatch):
    monkeypatch.setattr(redaction, "patterns", [re.compile(r"secret_\w+")])
    stacks, times, entered, sampled = StepStacks(), StepTimes(), SimpleQueue(), SimpleQueue()

    def secret_layer(depth, tensor):
        if depth:
            return secret_layer(depth - 1, tensor)
        return entered.put(threading.get_ident()), sampled.get(timeout=30)  # One line: one stack.

    reference = weakref.ref(tensor := {"a local value"})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(secret_layer, 30, tensor)
        step = Step(thread=entered.get(timeout=30))
        for _ in range(100):
            stacks.sample([step])
        sampled.put(None)
    del tensor
    assert is_freed(reference, collect=False)
    stacks.describe(times)
    (stack,) = times.stacks
    assert (stack.samples, times.stack_samples, len(stack.frames)) == (64, 64, 8)
    assert "agent/test_stalls.py:" in stack.frames[-1]
    assert "secret_layer" not in str(times)
