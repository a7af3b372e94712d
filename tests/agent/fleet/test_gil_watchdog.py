import os
import pickle
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from tensortap._base import memory
from tensortap._core.models import registry
from tensortap.fleet import py_spy
from tensortap.fleet.gil_watchdog import PULSE, GilHolds, GilWatchdog, ReporterConfig, has_room
from tensortap_proto import attributes as names
from tests.support.collector import clean_environment, wait_for
from tests.support.otlp_sink import Sink, attributes

pytestmark = pytest.mark.skipif(not GilWatchdog.can_run(), reason="needs Linux")

WORKER = """
import ctypes, signal, sys, threading, time
import torch
import tensortap as tap

def hold_for_user_17():
    ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)

def is_wound_up():
    frames = sys._current_frames()
    own = [one for one in threading.enumerate() if one.name == "tensortap-watchdog"]
    return own and own[0].ident in frames and frames[own[0].ident].f_code.co_name == "wait"

signal.signal(signal.SIGINT, signal.default_int_handler)
tap.init(endpoint=sys.argv[1], stuck_step=2, redact=[r"user.17"])
watch = tap.watch(torch.nn.Linear(1, 1), name="m")
while not is_wound_up():
    time.sleep(0.05)
with watch.step(["r1", "user-17"]):
    hold_for_user_17()
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("went on")
"""


def test_a_held_gil_is_reported_redacted_and_the_worker_goes_on(tmp_path):
    (script := tmp_path / "worker.py").write_text(WORKER)
    environment = clean_environment(TENSORTAP_SPOOL_DIR=str(tmp_path / "spool"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        Sink() as sink,
        subprocess.Popen([sys.executable, script, sink.endpoint], env=environment, **pipes) as job,
    ):
        try:
            record, *_ = wait_for(lambda: sink.logs, timeout=120)
            assert (job.communicate(b"x", timeout=120)[0], job.returncode) == (b"went on\n", 0)
        finally:
            job.kill()
    found = attributes(record)
    assert "holds the GIL" in record.body.string_value
    assert "in hold_for_" in found[names.EXCEPTION_STACKTRACE]
    assert found[names.REQUEST_ID][0] == "r1"
    assert not any(one in record.SerializeToString() for one in (b"user_17", b"user-17"))


def test_a_program_that_holds_the_gil_in_each_step_soon_starts_no_more_reporters():
    holds, fired = GilHolds(3), 0
    for now in range(0, 3000, 5):
        fired += holds.delay < 5
        holds.note(now, 5)
    assert (fired, holds.delay, holds.is_habit) == (3, 10, True)
    holds.note(3600, 1)
    assert (holds.delay, holds.is_habit) == (3, False)


def test_one_long_hold_does_not_delay_the_next_report():
    holds = GilHolds(3)
    holds.note(50, 40)
    assert holds.delay == 3


@pytest.mark.parametrize(("limit", "expected"), [(None, True), (2048, True), (1100, False)])
def test_no_reporter_starts_near_the_limit_of_memory(monkeypatch, limit, expected):
    cgroup = memory.Cgroup("", "", 0, limit and limit << 20, 1000 << 20)
    monkeypatch.setattr(memory, "own_cgroup", lambda: cgroup)
    assert has_room() is expected


def test_the_timer_is_gone_as_soon_as_the_watchdog_is_stopped():
    config = ReporterConfig(600, 600, None, (), is_rank=False, spool=None)
    watchdog = GilWatchdog(config, b"")
    watchdog.start()
    wait_for(lambda: watchdog._timer)
    watchdog.stop(0)
    assert watchdog._timer is None


def test_the_pulse_says_that_a_stepping_thread_compiles(monkeypatch):
    watch = SimpleNamespace(model=("m", None), steps=1, thread=threading.get_ident())
    monkeypatch.setattr(registry, "watches", lambda: [watch])
    watchdog = GilWatchdog(ReporterConfig(600, 600, None, (), is_rank=False, spool=None), b"")

    def is_compiling():
        return pickle.loads(os.pread(watchdog._files[PULSE].number, 1 << 16, 0)).is_compiling

    watchdog.start()
    try:
        wait_for(lambda: watchdog._timer and os.fstat(watchdog._files[PULSE].number).st_size)
        assert not is_compiling()
        compiler = compile("wait_for(is_compiling)", "/lib/triton/compiler/compiler.py", "eval")
        assert eval(compiler, {"wait_for": wait_for, "is_compiling": is_compiling})
    finally:
        watchdog.stop(0)


def test_a_process_that_cannot_be_read_has_no_stacks():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as not_python:
        assert py_spy.threads_of(not_python.pid) == []
