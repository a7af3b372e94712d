"""A distilgpt2 decode step with and without the agent: `python -m benchmarks.cpu_watch`.

Two processes share the model's weights and one core, and take turns step by step. One never imports
tensortap. The other has the agent's defaults, a span for each request and each step, and `watch`
with its checksums. A step's cost is the CPU time of all its process's threads while it runs.

Checksums take a share of the time that passes, so the agent's clock is set back by each wait for a
turn. It still runs while other programs have the core: on a busy machine the figures are too high.

- The median is the plain median plus the median difference of the pairs, which cancels drift.
- The p99 is that of each side. A machine's own hiccups decide it, so mind its interval.
- The mean, without the most extreme 1% of differences on either side, also has all that the agent
  does between its turns. Timers such as the heartbeat's run on then, so it counts them twice.

The run fails unless every step was checked and every span arrived.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.receiver import receiving
from benchmarks.report import Result, print_table
from benchmarks.watched import require_checked

REQUESTS, PROMPT, TOKENS = 60, 16, 40  # and one more request, which connects and learns ranges
RESAMPLES = 1000

Times = NDArray[np.float64]


def _serve(
    model: Any,
    turns: Connection,
    requests: int,
    *,
    span: Callable[..., Any] = lambda *_, **__: contextlib.nullcontext(),
    waited: Callable[[int], None] = lambda _: None,
) -> None:
    """Take a step in each turn, and answer with the process's CPU time before and after it."""
    import torch

    torch.manual_seed(0)
    for request in range(requests):
        inputs = {"input_ids": torch.randint(model.config.vocab_size, (1, PROMPT))}
        with span("session", "generate", request_id=f"request-{request}"), torch.inference_mode():
            for position in range(1 + TOKENS):
                paused = time.monotonic_ns()
                turns.recv()
                waited(time.monotonic_ns() - paused)
                began = time.process_time()
                with span("op", "step", position=position):
                    output = model(**inputs)
                    cache = "cache" if "cache" in output else "past_key_values"
                    inputs = {"input_ids": output.logits[:, -1:].argmax(-1), cache: output[cache]}
                turns.send((began, time.process_time()))


def _work(model: Any, endpoint: str | None, turns: Connection, requests: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if endpoint is None:
        _serve(model, turns, requests)
        return
    import tensortap as tap
    from tensortap._base import clock

    def set_back(nanoseconds: int) -> None:
        clock.offset_ns -= nanoseconds

    tap.init(service="benchmark", endpoint=endpoint)
    with tap.watch(model):
        _serve(model, turns, requests, span=tap.event, waited=set_back)
    if not tap.shutdown(30) or tap.counters():
        raise RuntimeError(f"the agent did not deliver everything: {tap.counters()}")


def _clocks(model: Any, endpoint: str, requests: int) -> Times:
    """CPU milliseconds by side (ours first), request, step, and the step's start or end."""
    context = multiprocessing.get_context("fork")
    workers, pipes = [], []
    for to in (endpoint, None):
        ours, theirs = context.Pipe()
        workers.append(context.Process(target=_work, args=(model, to, theirs, requests)))
        workers[-1].daemon = True
        workers[-1].start()
        theirs.close()  # so that a worker which dies ends the wait below
        pipes.append(ours)
    clocks = np.empty((2, requests, 1 + TOKENS, 2))
    for request, step in itertools.product(range(requests), range(1 + TOKENS)):
        for side in (0, 1) if request % 2 else (1, 0):  # Going first costs something too.
            pipes[side].send(None)
            clocks[side, request, step] = pipes[side].recv()
    for worker in workers:
        worker.join()
        if worker.exitcode:
            raise RuntimeError(f"a worker ended with status {worker.exitcode}")
    return clocks * 1e3


def _median(ours: Times, plain: Times) -> tuple[float, float]:
    base = float(np.median(plain))
    return base + float(np.median(ours - plain)), base


def _p99(ours: Times, plain: Times) -> tuple[float, float]:
    return float(np.quantile(ours, 0.99)), float(np.quantile(plain, 0.99))


def _mean(ours: Times, plain: Times) -> tuple[float, float]:
    base, cut = float(plain.mean()), len(plain) // 100
    return base + float(np.sort(ours - plain)[cut : len(plain) - cut].mean()), base


def _compare(clocks: Times) -> Iterator[Result]:
    began, ended = clocks[:, 1:, :, 0], clocks[:, 1:, :, 1]
    steps = (ended - began)[:, :, 1:].reshape(2, -1)  # without the prefills
    with_pauses = np.diff(ended).reshape(2, -1)
    pairs = steps.shape[1]
    picks = np.random.default_rng(0).integers(pairs, size=(RESAMPLES, pairs))
    for name, figure, times, most in (
        ("median", _median, steps, 0.015),
        ("p99", _p99, steps, 0.05),
        ("mean", _mean, with_pauses, None),
    ):
        ours, plain = figure(*times)
        ratios = [np.divide(*figure(*times[:, pick])) for pick in picks]
        low, high = np.quantile(ratios, (0.025, 0.975)) - 1
        note = f"{pairs} pairs of steps; 95% bootstrap interval {low:+.1%} to {high:+.1%}"
        what = f"distilgpt2 decode step with spans, watch and checksums, {name}"
        yield Result.overhead(what, "ms", ours, "no agent", plain, most=most, note=note)


def run(*, requests: int = REQUESTS) -> Iterator[Result]:
    # Not at the top, because the receiver's process imports this module again.
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    with receiving() as receiver:
        clocks = _clocks(model, receiver.endpoint, 1 + requests)
    steps = (1 + requests) * (1 + TOKENS)
    require_checked(receiver, steps)
    spans = sum(span.name in ("generate", "step") for span in receiver.spans())
    if spans != 1 + requests + steps:
        raise RuntimeError(f"{spans} of {1 + requests + steps} spans arrived")
    yield from _compare(clocks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=REQUESTS, help=f"of {TOKENS} steps each")
    print_table(run(requests=parser.parse_args().requests))
