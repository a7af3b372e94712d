"""Default `watch` on a graph-replayed decode step: `python -m benchmarks.gpu_watch`.

The model is the Transformers Llama with Llama 3.2 1B's dimensions and random bf16 weights. Graphs
of it with and without probes take turns, several captures of each. The cost is wall time, so the
readback counts too. When tokens are fetched after each step, the GPU also waits for the host.
"""

import contextlib
import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tensortap as tap
from benchmarks.receiver import receiving
from benchmarks.report import Result, print_table
from benchmarks.watched import require_checked

CONTEXT = 1024
BATCHES = (1, 8, 32)
CAPTURES, TURNS, STEPS = 5, 3, 25
CONFIG = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


class FixedCache:
    """Writes each step at the last position, so that a graph can be replayed for ever."""

    def __init__(self, config: Any, batch: int) -> None:
        shape = (config.num_hidden_layers, 2, batch, config.num_key_value_heads, CONTEXT)
        self._memory = torch.randn(*shape, config.head_dim, dtype=torch.bfloat16)

    def update(self, key: Any, value: Any, layer: int, *_: object) -> tuple[Any, Any]:
        keys, values = self._memory[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values

    def get_seq_length(self, *_: object) -> int:
        return CONTEXT - 1


def llama() -> Any:
    return AutoModelForCausalLM.from_config(LlamaConfig(**CONFIG), dtype=torch.bfloat16).eval()


def decoder(model: Any, batch: int) -> Callable[[], torch.Tensor]:
    renamed = "cache" in inspect.signature(model.forward).parameters
    inputs = {
        "input_ids": torch.randint(model.config.vocab_size, (batch, 1)),
        "position_ids": torch.full((batch, 1), CONTEXT - 1),
        "attention_mask": torch.ones(batch, 1, 1, CONTEXT, dtype=torch.bool),
        "cache" if renamed else "past_key_values": FixedCache(model.config, batch),
    }
    return lambda: model(**inputs).logits[:, -1].argmax(-1)


def captured(decode: Callable[[], torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    decode()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = decode()
    return graph, tokens


def compare(model: Any, batch: int) -> Iterator[Result]:
    decode, ids = decoder(model, batch), [f"request-{row}" for row in range(batch)]
    # The first capture runs about 1% slower than later ones, which would flatter us.
    plains = [captured(decode) for _ in range(1 + CAPTURES)][1:]
    with tap.watch(model) as watch:
        with watch.warmup():
            pairs = [(captured(decode), plain) for plain in plains]
        for fetch, how in ((False, "back to back"), (True, "tokens fetched each step")):
            turns = [
                (
                    turn(*probed, lambda: watch.step(ids, live_rows=batch), fetch),
                    turn(*plain, contextlib.nullcontext, fetch),
                )
                for _ in range(TURNS)
                for probed, plain in pairs
            ]
            base = statistics.median(without for _, without in turns)
            added = statistics.median(with_ - without for with_, without in turns)
            what = f"Llama 1B decode step, batch {batch}, {how}"
            yield Result.overhead(what, "µs", base + added, "no watch", base, most=0.01)


def turn(graph: Any, tokens: torch.Tensor, step: Callable[[], Any], fetch: bool) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        with step():
            graph.replay()
        if fetch:
            tokens.tolist()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS * 1e6


def run() -> Iterator[Result]:
    with torch.device("cuda"), torch.inference_mode(), receiving() as receiver:
        tap.init(service="benchmark", endpoint=receiver.endpoint)
        model = llama()
        for batch in BATCHES:
            yield from compare(model, batch)
        tap.shutdown()
    require_checked(receiver, len(BATCHES) * 2 * CAPTURES * TURNS * STEPS)
    if counters := tap.counters():
        raise RuntimeError(f"the agent left something out: {counters}")


if __name__ == "__main__":
    print_table(run())
