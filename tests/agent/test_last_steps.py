"""Crashes, hangs and errors carry the worker's last steps, and an OOM its evidence."""

import os
import random
import signal
import time

import numpy as np
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import tensortap as tap
from tensortap._base import memory
from tensortap._base.records import LogRecord, Severity
from tensortap._base.redaction import redact
from tensortap._core import agent as agents
from tensortap._core import out_of_memory
from tensortap._core.step import Step
from tensortap._core.step_log import StepLog
from tensortap._delivery.encode import Envelope
from tensortap._delivery.spool import crash, step_ring
from tensortap._delivery.transport import NetworkTransport
from tensortap.tensors.watch import Options, Watch
from tensortap_collector.analyze.last_steps import explain
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Gpu, GpuProcess
from tensortap_proto.stored_pb2 import LastStep, LastSteps, OutOfMemory
from tests.agent.scripts import finish
from tests.support.otlp_sink import attributes

GIB = 1 << 30
CUDA = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80.00 GiB of "
    "which 512.00 MiB is free. Including non-PyTorch memory, this process has 41.00 GiB memory in "
    "use. Of the allocated memory 39.00 GiB is allocated by PyTorch, and 1.00 GiB is reserved by "
    "PyTorch but unallocated."
)
# A watch with no model, since importing torch takes seconds.
WORKER = """\
from tensortap.tensors.watch import Options, Watch
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
tap.init(redact=["user-[0-9]+"])
watch = Watch(os, Options(name="m").new_runner(os, default_name="m", capacity=1, has_layers=False),
              detach=lambda: None)
def limit_memory(room):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, used + room))
"""


@pytest.fixture
def watch(agent):
    runner = Options(name="m").new_runner(os, default_name="m", capacity=1, has_layers=False)
    with Watch(os, runner, detach=lambda: None) as watching:
        yield watching


def carried(record):
    found = [pair.value for pair in record.attributes if pair.key == names.LAST_STEPS]
    return LastSteps.FromString(found[0].bytes_value) if found else None


def crash_in(directory):
    request = ExportLogsServiceRequest.FromString(crash.read_report(directory).record)
    return request.resource_logs[0].scope_logs[0].log_records[0]


def begun(log, **described):
    step = Step(model=("m", None), **described)
    step.start()
    log.begin(step)
    return step


def ran(log, **described):
    step = begun(log, **described)
    step.end_ns = step.start_ns + 5000
    log.end(step, lambda: None)


@pytest.mark.parametrize(
    ("death", "status", "fingerprint"),
    [
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "killed"),
        pytest.param(
            "ctypes.string_at(0)", -signal.SIGSEGV, "Segmentation fault", marks=pytest.mark.slow
        ),
    ],
)
def test_a_crash_has_the_last_steps_and_the_open_ones_requests(
    death, status, fingerprint, launch, tmp_path
):
    code = f"""
for n in range(100):
    with watch.step([f"done-{{n}}"], phase="decode", load=1):
        pass
with watch.step([f"r{{n}}" for n in range(255)] + ["of-user-77"], phase="prefill", load=900):
    if (child := os.fork()) == 0:
        with watch.step(["the child's"]):
            os._exit(0)
    os.waitpid(child, 0)
    {death}
"""
    process = launch(WORKER + code)
    assert finish(process)[0] == status
    (directory,) = [
        path.parent
        for path in (tmp_path / "spool").glob(f"*/{crash.WORKER}")
        if crash.read_worker(path.parent)[1][names.PROCESS_PID] == str(process.pid)
    ]
    if step_ring.mapped(tmp_path / "trial") is None:
        pytest.skip("this file system gets only a copy of the steps")
    assert b"user-77" not in (directory / crash.STEPS).read_bytes()
    record = crash_in(directory)
    *ended, last = carried(record).steps
    assert [list(step.request_ids) for step in ended] == [[f"done-{n}"] for n in range(85, 100)]
    assert (last.state, last.phase, last.load, last.requests) == (
        LastStep.OPEN,
        "prefill",
        900,
        256,
    )
    named = attributes(record)[names.REQUEST_ID]
    assert list(named) == [*(f"r{n}" for n in range(255)), "of-[REDACTED]"]
    assert attributes(record)[names.FINGERPRINT][1] == fingerprint
    assert not carried(record).HasField("out_of_memory")


LEAK = """
limit_memory(200 << 20)
kept = []
while True:
    with watch.step(["r"], load=4):
        b"x" * (40 << 20)  # A step's own memory, which leaves room to report when it fails.
        kept.append(b"x" * (6 << 20))
"""
OUTSIZED = """
limit_memory(200 << 20)
for load in [1, 2, 3] * 5 + [1000]:
    with watch.step(["r"], load=load):
        b"x" * (load << 20)
"""


@pytest.mark.parametrize(
    ("code", "cause"),
    [(LEAK, "leak"), pytest.param(OUTSIZED, "outsized_batch", marks=pytest.mark.slow)],
)
def test_a_real_failure_to_allocate_shows_its_cause(code, cause, launch, sink):
    patient = "from tensortap.integrations.process import exit\nexit.EXIT_TIME = 15\n"
    # Each thread's first allocation would otherwise take 64 MiB of the address space.
    one_arena = "ctypes.CDLL(None).mallopt(-8, 1)\n"
    assert finish(launch(one_arena + patient + WORKER + code))[0] == 1
    ((record, found),) = [(log, carried(log)) for log in sink.logs if carried(log)]
    assert found.out_of_memory.source == OutOfMemory.HOST
    assert found.out_of_memory.address_limit_bytes > found.out_of_memory.resident_bytes > 0
    assert explain(found, record.time_unix_nano // 1000).causes == [cause]


@pytest.mark.slow
def test_the_failures_of_torchs_and_onnx_runtimes_allocators_are_known(agent):
    import onnxruntime
    import torch
    from onnx import TensorProto, helper

    class Greedy(torch.nn.Linear):
        def forward(self, rows):
            torch.empty(1 << 50 if len(rows) > 9 else 1, dtype=torch.uint8)
            return super().forward(rows)

    with tap.watch(model := Greedy(4, 4)):
        for _ in range(4):
            model(torch.ones(2, 4))
        with pytest.raises(RuntimeError) as raised:
            model(torch.ones(64, 4))
        tap.capture_exception(raised.value)
    graph = helper.make_graph(
        [helper.make_node("ConstantOfShape", ["size"], ["y"])],
        "g",
        [helper.make_tensor_value_info("size", TensorProto.INT64, [1])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    )
    built = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = onnxruntime.InferenceSession(built.SerializeToString())
    with tap.watch(session, name="onnx"):
        with pytest.raises(Exception, match="alloc") as raised:
            session.run(None, {"size": np.array([1 << 48])})
        tap.capture_exception(raised.value)
    tap.flush()
    records = [*agent.logs, *(event for span in agent.spans for event in span.events)]
    of_torch, of_onnx = sorted(filter(None, map(carried, records)), key=lambda f: len(f.steps))
    assert [list(step.shape) for step in of_torch.steps] == [[2, 4]] * 4 + [[64, 4]]
    assert of_torch.out_of_memory.requested_bytes == 1 << 50
    assert explain(of_torch, of_torch.steps[-1].start_unix_micro).causes == ["outsized_batch"]
    assert (of_onnx.steps[-1].model, list(of_onnx.steps[-1].shape)) == ("onnx", [1])
    assert of_onnx.out_of_memory.requested_bytes == 1 << 50


def test_a_hang_and_a_failed_event_have_the_steps_and_a_plain_error_has_not(watch, agent):
    with watch.step(["waiting"]):
        hang = {names.ISSUE_KIND: "stuck", names.FINGERPRINT: "stuck"}
        agents.running.record_log(LogRecord(time.time_ns(), Severity.ERROR, "hung", hang))
    tap.logger().error("out of patience")
    with pytest.raises(KeyError), tap.event("op", "lookup"):
        raise KeyError
    tap.flush()
    logs = {log.body.string_value: carried(log) for log in agent.logs}
    assert [step.state for step in logs["hung"].steps] == [LastStep.OPEN]
    assert logs["out of patience"] is None
    assert carried(agent.span("lookup").events[0]).steps[0].state == LastStep.ENDED


def test_a_storm_leaves_the_steps_out_except_of_an_oom_and_of_the_end(watch, agent, monkeypatch):
    with watch.step(["r"]):
        pass
    monkeypatch.setattr(agents.running.recorder.last_steps._exceptions, "take", lambda: False)
    for error in (KeyError(), MemoryError()):
        tap.capture_exception(error)
    agents.running.record_log(LogRecord(time.time_ns(), Severity.FATAL, "the end", {}))
    tap.flush()
    assert [carried(log) is not None for log in agent.logs] == [False, True, True]


def test_a_gpus_oom_has_the_allocators_figures_and_the_gpus_processes(agent):
    held = [
        GpuProcess(pid=os.getpid(), used_bytes=41 * GIB),
        GpuProcess(pid=1, used_bytes=38 * GIB),
    ]
    agents.running.recorder.last_steps.gpus = lambda: [Gpu(uuid="GPU-a", processes=held)]
    wrapper = RuntimeError("the engine has died")
    wrapper.__cause__ = RuntimeError(CUDA)
    tap.capture_exception(wrapper)
    tap.flush()
    oom = (found := carried(agent.logs[0])).out_of_memory
    assert (oom.requested_bytes, oom.free_bytes, oom.capacity_bytes) == (
        2 * GIB,
        GIB // 2,
        80 * GIB,
    )
    assert (oom.allocated_bytes, oom.unused_bytes, oom.gpu) == (39 * GIB, GIB, "GPU-a")
    assert [process.own for process in oom.gpu_processes] == [True, False]
    assert explain(found, 0).causes == ["neighbour"]


@pytest.mark.parametrize(
    ("message", "stack"),
    [
        ("OOM command not allowed when used memory > 'maxmemory'", ""),
        ("CUDA error: an illegal memory access was encountered", ""),
        ("KeyError: 1", '  File "a.py", line 1\n    raise MemoryError\nKeyError: 1'),
    ],
)
def test_other_talk_of_memory_is_no_oom(message, stack):
    assert out_of_memory.in_error(message, stack) is None


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Files like those of a cgroup of version 2."""
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/pod\n")
    (path := tmp_path / "cgroups/pod").mkdir(parents=True)
    (path / "memory.events").write_text("oom 9\noom_kill 2\noom_group_kill 0\n")
    (path / "memory.max").write_text(f"{GIB}\n")
    monkeypatch.setattr(memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroups")
    return path


@pytest.mark.parametrize(
    ("used", "kills", "dead_for", "source"),
    [
        (0.5, 3, 0, OutOfMemory.KERNEL),
        (0.99, 2, 0, None),
        (0.5, 3, 3600, None),
        (0.99, None, 0, OutOfMemory.KILLED_NEAR_LIMIT),
        (0.5, None, 0, None),
    ],
)
def test_a_kill_is_for_memory_only_if_the_cgroup_says_so(
    used, kills, dead_for, source, cgroup, spool_dir
):
    (cgroup / "memory.stat").write_text(f"anon {int(used * GIB)}\nfile 5\n")
    files = crash.CrashFiles(
        spool_dir, Envelope({"a": 1}).resource, forked=False, faulthandler=False
    )
    files.note_host(bytes)
    for path in spool_dir.iterdir():
        os.utime(path, (time.time() - dead_for,) * 2)
    (cgroup / "memory.events").write_text("" if kills is None else f"oom_kill {kills}\n")
    record = crash_in(spool_dir)
    files.close()
    found = carried(record)
    assert (found and found.out_of_memory.source) == source
    assert list(attributes(record)[names.FINGERPRINT]) == ["crash", "killed"]
    assert not list(spool_dir.iterdir())


@pytest.mark.parametrize("disk", ["full", "btrfs"])
def test_a_disk_that_could_fail_a_mapped_write_gets_a_copy(disk, spool_dir, monkeypatch):
    files = crash.CrashFiles(
        spool_dir, Envelope({"a": 1}).resource, forked=False, faulthandler=False
    )
    log = StepLog()
    log.share = files.map_steps
    with monkeypatch.context() as patch:
        patch.setattr(step_ring, "filesystem_of", lambda _: "ext4" if disk == "full" else disk)
        patch.setattr(os, "write", lambda descriptor, content: 4096)
        ran(log, request_ids=("a",))
    begun(log, request_ids=("b",))
    assert not (spool_dir / crash.STEPS).exists()
    files.note_host(log.snapshot)
    record = crash_in(spool_dir)
    files.close()
    assert [step.state for step in carried(record).steps] == [LastStep.ENDED, LastStep.UNKNOWN]
    assert names.REQUEST_ID not in attributes(record)


def test_each_step_keeps_its_own_ids_or_none_however_they_come():
    log, choices = StepLog(), random.Random(1)
    begun(log, request_ids=("stuck",))
    given = {}
    for number in range(70):
        count = choices.choice([0, 1, 3, 300, 300, 2100])
        first = choices.randrange(2500)
        ids = [f"é{n:030d}" for n in range(first, first + count)]
        choices.shuffle(ids)
        given[number] = ids
        ran(log, request_ids=tuple(ids), load=number)
        if number % 10 == 0:
            stuck, *steps = step_ring.read(log.snapshot()).steps.steps
            assert (stuck.state, stuck.requests) == (LastStep.OPEN, 1)
            assert all(set(step.request_ids) <= set(given[step.load]) for step in steps)
            assert len(steps[-1].request_ids) == min(count, 8)


def test_the_ids_that_skip_redaction_are_ones_that_it_leaves():
    noise = random.Random(3)
    for _ in range(2000):
        digits = noise.choices("0123456789abcdef-", k=noise.randrange(64))
        request_id = noise.choice(["a", "cmpl-0", "chatcmpl-f"]) + "".join(digits)
        assert redact(request_id) == request_id
    log, secret = StepLog(), "sk-" + noise.randbytes(24).hex()
    ran(log, request_ids=(f"api_key={secret}",))
    assert secret.encode() not in log.snapshot()


def test_a_report_outlasts_a_lack_of_memory_to_send_it(agent, monkeypatch):
    send, failures = NetworkTransport.send, [MemoryError()]

    def failing_once(transport, payload):
        if b"no room" in payload and failures:
            raise failures.pop()
        return send(transport, payload)

    monkeypatch.setattr(NetworkTransport, "send", failing_once)
    tap.capture_exception(MemoryError("no room"))
    assert tap.flush(30)
    assert not failures
    assert carried(agent.logs[0]).out_of_memory.source == OutOfMemory.HOST


def test_an_interrupted_call_is_not_left_open_and_an_absurd_load_does_no_harm():
    log = StepLog()
    begun(log, owner="model", request_ids=("gone",))
    ran(log, owner="model", load=10**30)
    found = step_ring.read(log.snapshot())
    assert [step.state for step in found.steps.steps] == [LastStep.UNKNOWN, LastStep.ENDED]
    assert not found.open_requests


def test_the_marks_of_memory_span_a_long_life():
    log = StepLog()
    for second in range(1, 1001):
        step = begun(log)
        step.end_ns = second * 10**9
        log.end(step, lambda: None)
    seconds = [mark.time_unix_micro // 10**6 for mark in step_ring.read(log.snapshot()).steps.marks]
    assert seconds == list(range(32, 1000, 32))


def test_a_damaged_ring_gives_no_error():
    noise = random.Random(2)
    for _ in range(20):
        ring = bytearray(step_ring.MAGIC + noise.randbytes(step_ring.SIZE - len(step_ring.MAGIC)))
        ring[step_ring.SLOTS_AT] = noise.randint(1, 4)
        assert step_ring.read(bytes(ring)).steps.steps
    assert not step_ring.read(step_ring.MAGIC).steps.steps
