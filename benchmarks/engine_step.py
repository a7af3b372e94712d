"""The host's work for an engine's step, beside a stock span: `python -m benchmarks.engine_step`.

The real vLLM plugin and the real agent follow a stand-in engine (`replayed_engine`), and send to a
real collector. The engine takes a step every 5 ms and sleeps in between, so the agent's code runs
with cold caches, as it does in an engine. Answers have about 200 tokens, so requests keep starting
and ending. The same loop without the agent runs beside it, and the cost is the difference in the
CPU time of all threads. The run fails if a check is off, or if anything was dropped or missed.

Left out, since it needs a GPU: the kernels and the calls that launch them (in each step two probes,
the table's switch and its readback; now and then entropy, checksums and timing events), and NVML.
Also left out are the canary's rounds, which have a budget of their own, and the verdicts of
TENSORTAP_FAIL_REQUESTS, which is off by default. vLLM gives the front end a process of its own,
with a second agent; here they share one.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from numpy.typing import NDArray

import tensortap as tap
from benchmarks import spans
from benchmarks.replayed_engine import BLOCKS, ReplayedEngine
from benchmarks.report import Result, print_table
from benchmarks.turns import cpu_per_record
from tensortap._core import checks
from tensortap._core.models import registry
from tests.support.collector import running_collector

STEP_SECONDS = 0.005
PARTS = ("front end", "scheduler", "worker", "background threads")
# Requests in a step, the plugin's mode, and the most stock spans that we aim to cost.
CASES = ((32, "layers", 1), (256, "layers", 3), (32, "1", 1))

_WARM_UP_STEPS = 400  # The agent measures more in a model's first steps.
_STOCK_TURNS = 10


def take_steps(
    engine: ReplayedEngine, steps: int, also: Callable[[], None] = lambda: None
) -> NDArray[np.float64]:
    """The CPU microseconds of a step, for each of `PARTS`."""
    spent, clock = [0, 0, 0], time.thread_time_ns
    others, due = time.process_time_ns() - clock(), time.monotonic()
    for _ in range(steps):
        batch = engine.traffic.next_batch()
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
        engine.gpu.run()
    spent.append(time.process_time_ns() - clock() - others)
    return np.array([ns / steps / 1000 for ns in spent])


def _measure(requests: int, mode: str, steps: int, endpoint: str) -> NDArray[np.float64]:
    if mode != "0":
        tap.init(service="benchmark", endpoint=endpoint)
    engine = ReplayedEngine(requests, mode)
    take_steps(engine, _WARM_UP_STEPS)
    cost = take_steps(engine, steps)
    if mode != "0":
        _verify(with_layers=mode == "layers")
        tap.shutdown()
    return cost


def _verify(*, with_layers: bool) -> None:
    (watch,) = registry.watches()
    expected = {"canary"} | (set() if with_layers else {"layers"})
    found = checks.with_noted(watch.checks())
    off = [one for one in found if one.state != one.ON and one.name not in expected]
    if off or tap.counters() or not tap.flush(30):
        raise RuntimeError(f"not all was checked and sent: {off}, {tap.counters()}")


def _measure_stock(requests: int, mode: str, steps: int, endpoint: str) -> NDArray[np.float64]:
    """The engine without the agent, and with one span of the stock SDK in each step."""
    workloads, _ = spans._stock(endpoint)
    engine = ReplayedEngine(requests, "0")
    take_steps(engine, _WARM_UP_STEPS, lambda: workloads["roots"](1))
    return take_steps(engine, steps, lambda: workloads["roots"](1))


def _added(
    measure: Callable[[int, str, int, str], NDArray[np.float64]],
    requests: int,
    mode: str,
    steps: int,
    endpoint: str,
) -> NDArray[np.float64]:
    """Run `measure` beside the bare engine, each in a new process."""
    fork = multiprocessing.get_context("fork")  # so that torch is imported once
    with ProcessPoolExecutor(1, fork) as one, ProcessPoolExecutor(1, fork) as other:
        measured = one.submit(measure, requests, mode, steps, endpoint)
        bare = other.submit(_measure, requests, "0", steps, endpoint)
        return measured.result() - bare.result()


def _stock_span() -> float:
    turn = {"stock": spans.TURN["stock"]}
    return cpu_per_record("benchmarks.spans", "roots", turn, _STOCK_TURNS, spans._ids)["stock"]


def run(*, seconds: float = 30) -> Iterator[Result]:
    steps = round(seconds / STEP_SECONDS)
    with running_collector(fresh=True) as collector:
        paced = float(_added(_measure_stock, 32, "0", steps, collector.grpc).sum())
        for requests, mode, most in CASES:
            parts = _added(_measure, requests, mode, steps, collector.grpc)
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
