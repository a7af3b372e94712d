"""Records the CSV files beside it: real models' step times on one CPU thread, under varied loads.

    OMP_NUM_THREADS=1 python tests/data/step_times/record.py

Loads come in a random order, so that the machine's moods do not pass for their effect. Tokens and
caches are made up, which does not change the work. The files here come from a busy two-core
machine, so their wall times are much noisier than their CPU times.
"""

import csv
import functools
import random
import time
from pathlib import Path

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

chance = random.Random(0)


def between(low, high):
    """Even on a logarithmic scale."""
    return round(low * (high / low) ** chance.random())


def ids(sequences, length):
    return torch.randint(1000, 2000, (sequences, length))


def generation(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    while True:
        if chance.random() < 0.15:
            length = between(8, 96)
            call = functools.partial(model, ids(1, length), logits_to_keep=1)
            yield ("prefill", length, 1, length), call
            continue
        sequences, length, cache = between(1, 12), between(32, 500), DynamicCache()
        past = torch.ones(sequences, heads, length - 1, width)
        for layer in range(config.num_hidden_layers):
            cache.update(past, past, layer)
        call = functools.partial(model, ids(sequences, 1), past_key_values=cache)
        yield ("decode", sequences, sequences, sequences * length), call


def encoding(run):
    while True:
        sequences, length = between(1, 6), between(8, 64)
        tokens = sequences * length
        yield ("", tokens, sequences, tokens), functools.partial(run, ids(sequences, length))


def onnx_encoder(name):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(name, "onnx/model.onnx"), options)

    def run(batch):
        ones = torch.ones_like(batch).numpy()
        feed = {"input_ids": batch.numpy(), "attention_mask": ones, "token_type_ids": ones}
        session.run(None, feed)

    return run


def record(name, steps, count):
    for _ in range(10):
        next(steps)[1]()
    with Path(__file__).with_name(f"{name}.csv").open("w") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["phase", "tokens", "sequences", "context", "seconds", "cpu_seconds"])
        for _ in range(count):
            load, call = next(steps)
            wall, cpu = time.perf_counter(), time.thread_time()
            call()
            cpu, wall = time.thread_time() - cpu, time.perf_counter() - wall
            rows.writerow([*load, f"{wall:.5f}", f"{cpu:.5f}"])


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(1)
    with torch.inference_mode():
        record("minilm_onnx", encoding(onnx_encoder("Xenova/all-MiniLM-L6-v2")), 600)
        record("distilgpt2", generation("distilbert/distilgpt2"), 600)
        encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
        record("minilm", encoding(encoder), 600)
        record("smollm2", generation("HuggingFaceTB/SmolLM2-135M-Instruct"), 400)
