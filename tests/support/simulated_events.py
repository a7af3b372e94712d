"""What happens to a simulated fleet: ordinary changes that are no issue, and faults that are."""

import math
import time
from dataclasses import dataclass

from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Xid
from tests.support.batches import exception, tensor
from tests.support.simulated_fleet import MAIN, NEXT, SHARDED
from tests.support.simulated_worker import MODEL, PARAMETERS


@dataclass(frozen=True)
class Planted:
    """The one issue that a fault should become."""

    kind: str
    title: str  # a part of it
    workers: list
    count: int
    blames: str = ""  # a part of the sentence that says where it happens


def begin_ordinary_changes(fleet):
    """Each of these looks like a fault to a naive rule."""
    for worker, tokens in zip(fleet.pick(3), (2, 6, 400), strict=True):
        worker.prompt_tokens = tokens
    for worker in fleet.pick(2):
        worker.leaving = True
    for worker in fleet.pick(3):  # under autocast
        worker.dtype = "bfloat16"
    (writes_code,) = fleet.pick()
    writes_code.loops, writes_code.batch = 0.05, 64
    (idle,) = fleet.pick()
    idle.serving = False
    (first_of_a_rollout,) = fleet.pick()  # whose owner did not change the version
    first_of_a_rollout.load("retrained")
    first_of_a_rollout.gains["transformer.h.2"] = 3
    for worker in fleet.pick(2):
        worker.version = "3"
        worker.load("released")
    halfway, updated = fleet.pick(2)
    halfway.updating, updated.revision = True, "adapter-7"
    for worker in (halfway, updated):
        worker.checksums[PARAMETERS[0]] += 1
    for worker in fleet.live(NEXT)[::2]:  # a rollout that is halfway
        worker.load("retrained")


def plant_faults(fleet):
    """One of each kind. Those that rest on windows or silence take a few rounds to show."""
    return [fault(fleet) for fault in FAULTS]


def bad_host(fleet):
    """An asynchronous CUDA error, which surfaces at any frame."""
    host = fleet.pick()[0].host
    workers = [w for w in fleet.live() + fleet.live(NEXT) if w.host == host and not w.leaving]
    message = "CUDA error: uncorrectable ECC error encountered"
    for worker in workers:
        for function in ("sample", "attention", "copy_blocks"):
            stack = traceback_of(worker, function, f"RuntimeError: {message}")
            _fail(worker, "RuntimeError", message, stack)
    return Planted("error", "uncorrectable ECC", workers, 3 * len(workers), f"host {host}")


def bad_version(fleet):
    """The same cause with different numbers each time."""
    workers = fleet.live(NEXT)
    for worker in workers:
        wanted, free = worker.chance.uniform(1, 9), worker.chance.uniform(10, 900)
        worker.log(
            f"CUDA out of memory. Tried to allocate {wanted:.2f} GiB. GPU 0 "
            f"has a total capacity of 139.72 GiB of which {free:.2f} MiB is free."
        )
    return Planted("error", "out of memory", workers, len(workers), "version 2")


def failure_in_three_forms(fleet):
    """As a stock SDK sends it: a log record, an exception on each span, and failed spans."""
    workers = fleet.pick(5)
    for worker in workers:
        message = f"prompt of {worker.chance.randrange(5000, 9000)} tokens exceeds the context"
        stack = traceback_of(worker, "admit", f"ValueError: {message}")
        request = _fail(worker, "ValueError", message, stack)
        inner = worker.span("admit", parent=request, status=request.status, events=request.events)
        described = {
            names.EXCEPTION_TYPE: "ValueError",
            names.EXCEPTION_MESSAGE: message,
            names.EXCEPTION_STACKTRACE: stack,
        }
        worker.log("request failed", attributes=described, span=inner)
    return Planted("error", "exceeds the context", workers, len(workers))


def traceback_in_a_message(fleet):
    workers = fleet.pick(4)
    for worker in workers:
        worker.log("Engine loop died\n" + traceback_of(worker, "lookup", "KeyError: 'rope_theta'"))
    return Planted("error", "KeyError", workers, len(workers))


def status_report(fleet):
    workers = fleet.pick(3)
    described = {
        names.STATUS_CODE: "UNSUPPORTED_NODE",
        names.STATUS_DESCRIPTION: "no importer is registered",
        names.STATUS_OPERATOR: "GridSample",
        names.STATUS_NODE_NAME: "/warp/GridSample",
    }
    for worker in workers:
        worker.log("UNSUPPORTED_NODE: no importer is registered", attributes=described)
    return Planted("error", "UNSUPPORTED_NODE", workers, len(workers))


def error_storm(fleet):
    (worker,) = fleet.pick()
    folded = {names.ERROR_COUNT: 100_000, names.ERROR_FIRST_TIME: time.time_ns() - 10**9}
    worker.log("the block table is full", attributes=folded)
    return Planted("error", "block table is full", [worker], 100_000)


def xid_event(fleet):
    (worker,) = fleet.pick()
    worker.xids.append(Xid(code=79, time_unix_micro=time.time_ns() // 1000))
    worker.log("Xid 79: GPU has fallen off the bus")
    return Planted("error", "Xid 79", [worker], 1)


def nan_in_a_layer(fleet, worker=None):
    worker = worker or fleet.pick()[0]
    block, leaf = "transformer.h.3", "transformer.h.3.mlp.c_fc"
    for blamed in (block, leaf, leaf):  # The first step sees only the block.
        described = {
            names.ANOMALY_KIND: "nan",
            names.ANOMALY_TENSOR: blamed,
            names.ANOMALY_BLOCK: block,
        }
        worker.span(
            names.TENSOR_STATS_SPAN,
            worker.labels | described,
            parent=worker.request(),
            events=[
                tensor("transformer.h.2", max=260.0, nan=0),
                tensor(blamed, max=math.inf, nan=8),
            ],
            status=Status(code=Status.STATUS_CODE_ERROR, message=f"NaN in {blamed}"),
        )
    return Planted("tensor", f"NaN in {leaf}", [worker], 3)


def vanished_worker(fleet):
    (worker,) = fleet.pick()
    worker.alive = False
    return Planted("vanished", "", [worker], 1)


def vanished_replica(fleet):
    ranks = fleet.pick_replica()
    for rank in ranks:
        rank.alive = False
    return Planted("vanished", "", ranks, 1, f"replica {ranks[0].replica}")


def error_in_every_rank(fleet):
    ranks = fleet.pick_replica()
    for rank in ranks:
        for request in range(20):
            rank.log("the draft model is out of step", attributes={names.REQUEST_ID: f"r{request}"})
    return Planted("error", "out of step", ranks, 20, f"replica {ranks[0].replica}, out of")


def stuck_step(fleet):
    (worker,) = fleet.pick(deployment=SHARDED)
    worker.serving = False
    stack = {names.EXCEPTION_STACKTRACE: traceback_of(worker, "all_reduce", "")}
    worker.log(f"A step of {MODEL} is stuck", attributes=_issue("stuck", MODEL) | stack)
    return Planted("stuck", "stuck", [worker], 1)


def bit_flipped_while_loading(fleet):
    """The worker never saw the right value, so only its replicas can tell."""
    (worker,) = fleet.pick(deployment=SHARDED)
    parameter = _flip(worker)
    return Planted("weights", parameter, [worker], 1)


def bit_flipped_in_memory(fleet):
    """Both the worker and its replicas tell: two occurrences of one issue."""
    (worker,) = fleet.pick(deployment=MAIN)
    parameter = _flip(worker)
    worker.errors[".".join(parameter.split(".")[:3])] = 0.01  # Its canary must not tell again.
    described = _issue("weights", MODEL, parameter) | {names.ISSUE_TENSOR: parameter}
    worker.log(f"Weight {parameter} of {MODEL} changed in place", attributes=described)
    return Planted("weights", parameter, [worker], 2)


def wrong_kernel(fleet):
    """Its canary, its layers' rms and its answers all show it."""
    (worker,) = fleet.pick()
    worker.gains["transformer.h.3"], worker.garbled = 4, 0.9
    return Planted("canary", "first in transformer.h.3", [worker], 1)


def slightly_wrong_replica(fleet):
    ranks = fleet.pick_replica()
    for rank in ranks:
        rank.errors["transformer.h.1"] = 0.004
    return Planted("canary", "first in transformer.h.1", ranks, 1, f"replica {ranks[0].replica}")


def garbage_under_load(fleet):
    (worker,) = fleet.pick()
    worker.garbled = 0.9
    return Planted("output", "", [worker], 1)


def diverging_layer(fleet):
    """In a worker that has no canary."""
    (worker,) = fleet.pick()
    worker.dtype = None
    layer = f"transformer.h.{worker.chance.randrange(2, 5)}"
    worker.gains[layer] = 4
    return Planted("divergence", layer, [worker], 1)


def slow_replica(fleet):
    (worker,) = fleet.pick()
    worker.slowness = 1.3
    return Planted("slow", "are slow", [worker], 1)


FAULTS = (
    vanished_worker,
    vanished_replica,
    error_in_every_rank,
    bad_host,
    bad_version,
    failure_in_three_forms,
    traceback_in_a_message,
    status_report,
    error_storm,
    xid_event,
    nan_in_a_layer,
    stuck_step,
    bit_flipped_while_loading,
    bit_flipped_in_memory,
    wrong_kernel,
    slightly_wrong_replica,
    garbage_under_load,
    diverging_layer,
    slow_replica,
)


def _flip(worker):
    parameter = worker.chance.choice(PARAMETERS)
    worker.checksums[parameter] ^= 1 << worker.chance.randrange(64)
    return parameter


def _issue(kind, *parts):
    return {names.ISSUE_KIND: kind, names.FINGERPRINT: [kind, *parts]}


def _fail(worker, error_type, message, stack):
    return worker.request(
        events=[exception(message, error_type, {names.EXCEPTION_STACKTRACE: stack})],
        status=Status(code=Status.STATUS_CODE_ERROR, message=f"{error_type}: {message}"),
    )


def traceback_of(worker, function, last_line):
    """Install paths and line numbers differ between workers."""
    root, line = worker.chance.choice(("/app", "/srv/release-41")), worker.chance.randrange(20, 400)
    return (
        "Traceback (most recent call last):\n"
        f'  File "{root}/serving/engine.py", line {line}, in step\n'
        f"    self.{function}(batch)\n"
        f'  File "{root}/serving/runner.py", line {line + 9}, in {function}\n'
        "    return run(batch)\n"
        f"{last_line}"
    )
