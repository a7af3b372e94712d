"""Weight checksums of distilgpt2, on one core: `python -m benchmarks.cpu_checksums`.

The CPU time of a whole pass, beside zlib's CRC-32 over the same memory. Then the time from a
flipped bit to its error, in the parameter that a pass reads last, for an idle and a busy worker.
The run fails unless that error comes.
"""

import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import tensortap as tap
from benchmarks.report import Result, print_table
from tensortap import testing

PATIENCE = 120  # seconds


def _milliseconds(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return (time.thread_time() - began) * 1e3


def _seconds_until_noticed(model: Any, meanwhile: Callable[[], object]) -> float:
    *_, last = model.parameters()
    with testing.record() as seen, tap.watch(model), torch.inference_mode():
        last.detach().numpy().view("u1")[0] ^= 1
        began = time.monotonic()
        while not seen.logs:
            if time.monotonic() - began > PATIENCE:
                raise RuntimeError(f"a flipped bit went unnoticed for {PATIENCE} s")
            meanwhile()
        return time.monotonic() - began


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    weights = [weight.detach().numpy() for weight in model.parameters()]

    with tap.watch(model) as watch:
        ours = min(_milliseconds(watch._runner.checksums.read_all) for _ in range(5))
    peer = min(_milliseconds(lambda: [zlib.crc32(one.data) for one in weights]) for _ in range(3))
    megabytes = sum(weight.nbytes for weight in weights) / 1e6
    yield Result(f"checksums of distilgpt2's {megabytes:.0f} MB", "ms", ours, "zlib CRC-32", peer)

    idle = _seconds_until_noticed(model, lambda: time.sleep(0.2))
    yield Result("a flipped weight until its error, idle worker", "s", idle)
    busy = _seconds_until_noticed(model, lambda: [model(torch.tensor([[1]])) for _ in range(10)])
    yield Result("a flipped weight until its error, busy worker", "s", busy)


if __name__ == "__main__":
    print_table(run())
