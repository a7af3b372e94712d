"""Default `watch` on a distilgpt2 decode step, on one core: `python -m benchmarks.cpu_watch`.

Two modules that share their weights take turns, step by step: one watched and one not, with the
roles swapped half-way. The added cost is the mean difference of the pairs, without the most extreme
1% on either side, plus the CPU time that all other threads use in the time of a step.
"""

import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import tensortap as tap
from benchmarks.report import Result, print_table
from benchmarks.watched import checking

REQUESTS, TOKENS = 20, 40


def decode(model: Any, prompt: torch.Tensor) -> Iterator[float]:
    """Yield the thread's CPU milliseconds for each step, the prefill first."""
    inputs: dict[str, Any] = {"input_ids": prompt}
    for _ in range(1 + TOKENS):
        start = time.thread_time()
        output = model(**inputs)
        yield (time.thread_time() - start) * 1e3
        cache = "cache" if "cache" in output else "past_key_values"
        inputs = {"input_ids": output.logits[:, -1:].argmax(-1), cache: output[cache]}


def _prompt() -> torch.Tensor:
    return torch.randint(50257, (1, 16))


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    pairs: list[tuple[float, ...]] = []
    others = 0.0
    with checking(2 * (1 + REQUESTS) * (1 + TOKENS)), torch.inference_mode():
        for watched, plain in ((model, twin), (twin, model)):
            with tap.watch(watched):
                list(decode(watched, _prompt()))  # connects, and learns the layers' ranges
                tap.flush()
                others += time.thread_time() - time.process_time()
                for request in range(REQUESTS):
                    prompt = _prompt()
                    order = 1 if request % 2 else -1  # going first costs something too
                    both = (decode(watched, prompt), decode(plain, prompt))[::order]
                    pairs += [pair[::order] for pair in zip(*both, strict=True)][1:]
                tap.flush()
                others += time.process_time() - time.thread_time()
    differences, cut = sorted(a - b for a, b in pairs), len(pairs) // 100
    # Background work goes by the clock, and a worker's step lasts half as long as a pair.
    background = others * 1e3 / (2 * len(pairs))
    added = statistics.fmean(differences[cut:-cut]) + background
    base = statistics.fmean(sorted(without for _, without in pairs)[cut:-cut])
    error = statistics.stdev(differences[cut:-cut]) / len(pairs) ** 0.5
    print(f"{len(pairs)} pairs; standard error {error / base:.2%}; background {background:.3f} ms")
    yield Result.overhead("distilgpt2 decode step", "ms", base + added, "no watch", base, most=0.02)


if __name__ == "__main__":
    print_table(run())
