import threading
import time

import torch

import tensortap as tap
from tensortap._base import clock
from tensortap._core.step import Step
from tensortap.fleet.stuck_steps import StuckSteps
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes


def begun(seconds_ago, thread):
    """With no thread, it has ended on the host and waits for its GPU."""
    step = Step()
    step.start()
    step.start_ns = clock.now_ns() - int(seconds_ago * 1e9)
    step.thread, step.ended = thread, thread is None
    return step


class Waiting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.go_on = torch.nn.Linear(2, 2), threading.Event()

    def forward(self, x):
        self.go_on.wait(30)
        return self.layer(x)


def test_a_step_that_hangs_is_reported_once_with_every_threads_stack(fleet):
    def serve():
        with tap.event("session", "generate", request_id="r1"):
            model(torch.ones(1, 2))

    tap.init(endpoint=fleet.endpoint, stuck_step=0.2)
    model = Waiting()
    with tap.watch(model, name="slow", version="2"):
        thread = threading.Thread(target=serve, name="server")
        thread.start()
        fleet.wait_for(lambda: fleet.logs)
        time.sleep(0.6)
        model.go_on.set()
        thread.join()
    assert tap.flush(20)
    (record,) = fleet.logs
    found = attributes(record)
    assert record.body.string_value.startswith("A step of slow is stuck")
    assert (found[names.FINGERPRINT], found[names.ISSUE_KIND]) == (["stuck", "slow"], "stuck")
    assert (found[names.REQUEST_ID], found[names.MODEL_VERSION]) == (["r1"], "2")
    assert record.trace_id == fleet.span("generate").trace_id
    own, others = found[names.EXCEPTION_STACKTRACE].split("\nThread ", 1)
    assert own.startswith("Thread server (in the step)")
    assert "self.go_on.wait(30)" in own
    assert "MainThread" in others


def test_steps_that_a_gpu_never_finishes_are_one_report(watch_stub):
    records, model = [], watch_stub("gpt2")
    stuck = StuckSteps(60, records.append)
    model.open = [begun(30, None)]
    stuck.tick()
    assert not records
    for seconds in (90, 80, 70):
        model.open.append(begun(seconds, None))
        stuck.tick()
    (record,) = records
    assert record.message == "A step of gpt2 is stuck: its GPU has not finished it after 90 s"


def test_a_step_that_compiles_gets_ten_times_as_long(watch_stub):
    records, model = [], watch_stub("gpt2")
    stuck = StuckSteps(60, records.append)
    compiler = {"__name__": "torch._dynamo.convert_frame", "stuck": stuck}
    model.open = [begun(500, threading.get_ident())]
    exec("stuck.tick()", compiler)
    stuck.tick()  # Nor is it stuck the moment that the compiler is done.
    assert not records
    model.open = [begun(700, threading.get_ident())]
    exec("stuck.tick()", compiler)
    assert len(records) == 1


def test_a_step_left_open_by_a_thread_that_ended_is_not_stuck(watch_stub):
    records = []
    watch_stub("gpt2").open = [begun(90, thread=-1)]
    StuckSteps(60, records.append).tick()
    assert not records
