"""The host's work for an engine's step, beside a stock span: `python -m benchmarks.engine_step`.

The real vLLM plugin and the real agent follow a stand-in engine (`replayed_engine`), and send to a
real collector. As in vLLM, the front end has one process and agent, and the scheduler and worker
have another. The engine takes a step every 5 ms and sleeps in between, so the agent's code runs
with cold caches, as it does in an engine. Answers have about 200 tokens, so requests keep starting
and ending. The same loop without the agent runs beside them. The cost is the difference in the CPU
time of the engine's calls and of all other threads, summed over both processes. The run fails if a
check is off, if anything was dropped, or if an answer or a step went unseen.

Left out, since it needs a GPU: the kernels and the calls that launch them (in each step two probes,
the table's switch and its readback; now and then entropy, checksums and timing events), and NVML.
Also left out are the canary's rounds, which have a budget of their own, and the verdicts of
TENSORTAP_FAIL_REQUESTS, which is off by default.
"""

from __future__ import annotations

import argparse
import faulthandler
import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tensortap as tap
from benchmarks import spans
from benchmarks.report import Result, print_table
from benchmarks.turns import cpu_per_record
from tensortap._core import checks
from tensortap._core.models import registry
from tensortap._core.outputs import outputs
from tests.support.collector import running_collector

if TYPE_CHECKING:  # It imports torch, and each receiver's process imports this module again.
    from benchmarks.replayed_engine import ReplayedEngine

    MakeEngine: TypeAlias = Callable[..., ReplayedEngine]

Cost: TypeAlias = NDArray[np.float64]

STEP_SECONDS = 0.005
PARTS = ("front end", "its background threads", "scheduler", "worker", "their background threads")
# Requests in a step, the plugin's mode, and the most stock spans that we aim to cost.
CASES = ((32, "layers", 1), (256, "layers", 3), (32, "1", 1))

_WARM_UP_STEPS = 400  # The agent measures more in a model's first steps.
_STOCK_TURNS = 10
_PATIENCE = 60  # seconds, beyond five times a case's own


def take_steps(engine: ReplayedEngine, steps: int, also: Callable[[], None] = lambda: None) -> Cost:
    """The CPU microseconds of a step in the front end, scheduler, worker and other threads."""
    spent, clock = [0, 0, 0], time.thread_time_ns
    others, due = time.process_time_ns() - clock(), time.monotonic()
    for _ in range(steps):
        gc.disable()  # A collection that the agent's objects bring on must fall where it is timed.
        engine.gpu.run()
        batch = engine.traffic.next_batch()
        gc.enable()
        due = max(due + STEP_SECONDS, time.monotonic())
        time.sleep(max(due - time.monotonic(), 0))
        began = clock()
        engine.serve(batch)
        served = clock()
        engine.schedule(batch)
        scheduled = clock()
        engine.execute(batch)
        also()
        spent[2] += clock() - scheduled
        spent[1] += scheduled - served
        spent[0] += served - began
    spent.append(time.process_time_ns() - clock() - others)
    engine.gpu.run()
    return np.array([ns / steps / 1000 for ns in spent])


def _bare(make: MakeEngine, steps: int) -> Cost:
    take_steps(engine := make("0"), _WARM_UP_STEPS)
    return take_steps(engine, steps)


def _followed(make: MakeEngine, steps: int, *, mode: str, front_end: bool, endpoint: str) -> Cost:
    tap.init(service="benchmark", endpoint=endpoint)
    take_steps(engine := make(mode, front_end=front_end), _WARM_UP_STEPS)
    cost = take_steps(engine, steps)
    if not tap.flush(30) or tap.counters():
        raise RuntimeError(f"not all was sent: {tap.counters()}")
    (seen,) = outputs.describe().values()
    if not front_end:
        _verify_watch(steps, with_layers=mode == "layers")
    if not (seen.answers == engine.traffic.ended if front_end else seen.entropy_samples):
        raise RuntimeError(f"{engine.traffic.ended} requests ended, and the agent has:\n{seen}")
    tap.shutdown()
    return cost


def _verify_watch(steps: int, *, with_layers: bool) -> None:
    (watch,) = registry.watches()
    expected = {"canary"} | (set() if with_layers else {"layers"})
    found = checks.with_noted(watch.checks())
    off = [one for one in found if one.state != one.ON and one.name not in expected]
    if off or watch.steps < _WARM_UP_STEPS + steps:
        raise RuntimeError(f"not all was checked: {off}, {watch.steps} steps")


def _with_stock_span(make: MakeEngine, steps: int, *, endpoint: str) -> Cost:
    """The engine without the agent, and with one span of the stock SDK in each step."""
    workloads, _ = spans._stock(endpoint)
    take_steps(engine := make("0"), _WARM_UP_STEPS, lambda: workloads["roots"](1))
    return take_steps(engine, steps, lambda: workloads["roots"](1))


def _added(make: MakeEngine, steps: int, *measures: Callable[..., Cost]) -> list[Cost]:
    """Run `measures` beside the bare engine, each in a new process."""
    fork = multiprocessing.get_context("fork")  # so that torch is imported once
    # A process that hangs prints its stacks and ends the run.
    limit = _PATIENCE + 5 * STEP_SECONDS * (_WARM_UP_STEPS + steps)
    deadline = partial(faulthandler.dump_traceback_later, limit, exit=True)
    # One pool, which forks them all before it starts any thread.
    with ProcessPoolExecutor(1 + len(measures), fork, deadline) as pool:
        bare, *others = [pool.submit(one, make, steps) for one in (_bare, *measures)]
        return [one.result() - bare.result() for one in others]


def _stock_span() -> float:
    turn = {"stock": spans.TURN["stock"]}
    return cpu_per_record("benchmarks.spans", "roots", turn, _STOCK_TURNS, spans._ids)["stock"]


def run(*, seconds: float = 30) -> Iterator[Result]:
    from benchmarks.replayed_engine import BLOCKS, ReplayedEngine

    steps = round(seconds / STEP_SECONDS)
    with running_collector(fresh=True) as collector:
        stock = partial(_with_stock_span, endpoint=collector.grpc)
        paced = float(np.sum(_added(partial(ReplayedEngine, 32), steps, stock)))
        for requests, mode, most in CASES:
            followed = partial(_followed, mode=mode, endpoint=collector.grpc)
            both = partial(followed, front_end=True), partial(followed, front_end=False)
            front, core = _added(partial(ReplayedEngine, requests), steps, *both)
            parts = np.array([front[:3].sum(), front[3], core[:2].sum(), *core[2:]])
            probed = f"{BLOCKS} blocks" if mode == "layers" else "outputs only"
            what, total = f"engine step, {requests} requests, {probed}", float(parts.sum())
            note = ", ".join(f"{name} {us:.0f} µs" for name, us in zip(PARTS, parts, strict=True))
            peer = "a stock span in a tight loop"
            yield Result.multiple(what, "µs", total, peer, _stock_span(), most=most, note=note)
            yield Result.multiple(what, "µs", total, "a stock span in each step", paced)
        if issues := collector.api("issues")["issues"]:
            raise RuntimeError(f"sound steps raised an issue: {issues[0]['title']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="that each case is measured for")
    print_table(run(seconds=parser.parse_args().seconds))
