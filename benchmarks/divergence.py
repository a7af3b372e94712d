"""How often the comparison of replicas names a real fault, and how often it blames mere traffic.

Each model runs once on every input, healthy and with each fault. A sample is then the median of the
steps of some of those requests, each served alone, so thousands of fleets cost no more runs. Needs
the `dev` extra.

    python -m benchmarks.divergence

The thresholds were set on the same recordings, so nothing is held out.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import math
import pydoc_data.topics
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tensortap.tensors.summary import LEAST_STEPS
from tensortap_collector.analyze.peers import Replica
from tensortap_collector.fleet.layers import WINDOWS, diverging_layers
from tensortap_proto.fleet_pb2 import Layer, Model
from tensortap_proto.stored_pb2 import Worker

Requests: TypeAlias = NDArray[np.float64]  # by request, step and layer: the mean square
Change: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

FLEETS = [(peers, requests) for peers in (3, 8, 50) for requests in (2, 10, 100)]
ROUNDS = 100
SAMPLES = 1000  # of each traffic, which the replicas draw from
TOKENS = 40
FAULTS: Mapping[str, Change] = {
    "output x 2": lambda output: output * 2,
    "output x 4": lambda output: output * 4,
    "output x 30": lambda output: output * 30,
    "output / 4": lambda output: output / 4,
    "0.1% of values x 256": lambda output: output * (1 + 255 * (torch.rand_like(output) < 0.001)),
}


@dataclass(frozen=True)
class Recording:
    layers: Sequence[str]
    usual: Requests
    other_traffic: Mapping[str, Requests]
    faults: Mapping[tuple[str, str], Requests]  # by fault and layer


@contextlib.contextmanager
def hooked(model: Any, layer: str, hook: Callable[[torch.Tensor], Any]) -> Iterator[None]:
    module = model.get_submodule(layer)
    with module.register_forward_hook(lambda _module, _inputs, output: hook(output)):
        yield


def mean_squares(model: Any, layers: Sequence[str], batch: torch.Tensor, *, keep: int) -> Requests:
    """By the first `keep` dimensions of each output, and then by layer."""
    found: list[torch.Tensor] = []

    def measure(output: torch.Tensor) -> None:
        found.append(output.flatten(keep).square().mean(keep).double())

    with contextlib.ExitStack() as stack, torch.inference_mode():
        for layer in layers:
            stack.enter_context(hooked(model, layer, measure))
        model(batch)
    return torch.stack(found, keep).numpy()


def tokens_of(name: str, layers: Sequence[str], faulty: Sequence[str]) -> Recording:
    """With a step for each token. The model is causal, so one run gives them all."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    chance = random.Random(0)

    def run(text: str, prompts: int) -> Requests:
        starts = random.Random(0).sample(range(len(text) - 400), prompts)
        batch = torch.tensor([tokenize(text[at : at + 400]).input_ids[:TOKENS] for at in starts])
        return mean_squares(model, layers, batch, keep=2)

    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    numbers = json.dumps([round(chance.gauss(0, 99), 2) for _ in range(999)])
    other_traffic = {
        "code": run(inspect.getsource(argparse), 6),
        "numbers": run(numbers, 4),
        "Chinese characters": run("".join(chr(chance.randrange(19968, 21000)) for _ in numbers), 4),
        "one repeated word": run(" again" * 200, 1),
    }
    faults = {}
    for fault, change in FAULTS.items():
        for layer in faulty:
            with hooked(model, layer, change):
                faults[fault, layer] = run(prose, 12)
    return Recording(layers, run(prose, 12), other_traffic, faults)


def served(
    tokens: Recording, steps: Callable[[Requests], Requests], more: Mapping[str, Requests]
) -> Recording:
    traffic = {name: steps(pool) for name, pool in tokens.other_traffic.items()}
    faults = {name: steps(pool) for name, pool in tokens.faults.items()}
    return Recording(tokens.layers, steps(tokens.usual), {**more, **traffic}, faults)


def decoding(tokens: Recording) -> Recording:
    """Prefills are in no sample, so prefix-cache hits cannot show here."""
    lengths = {
        "short prompts, short answers": tokens.usual[:, 1:5],
        "long prompts, short answers": tokens.usual[:, -4:],
    }
    return served(tokens, lambda pool: pool[:, 8:], lengths)


def whole_prompts(tokens: Recording) -> Recording:
    """A step for each prompt. Those of one kind are within a factor of two in length."""

    def prompts(pool: Requests, lengths: slice = slice(TOKENS // 2, None)) -> Requests:
        means: Requests = pool.cumsum(1) / np.arange(1, TOKENS + 1)[:, None]
        return means[:, lengths].reshape(-1, 1, len(tokens.layers))

    lengths = {
        "only the shortest prompts": prompts(tokens.usual, slice(TOKENS // 2, TOKENS // 2 + 1)),
        "only the longest prompts": prompts(tokens.usual, slice(-1, None)),
    }
    return served(tokens, prompts, lengths)


def resnet18() -> Recording:
    model = importlib.import_module("tests.tensors.resnet").pretrained()
    images = importlib.import_module("sklearn.datasets").load_sample_images().images
    photos = [torch.tensor(image).permute(2, 0, 1) / 255 for image in images]
    layers = [*(f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)), "fc"]
    corners = [(y, x) for y in range(0, 330, 105) for x in range(0, 540, 135)]
    crops = torch.stack([photo[:, y : y + 96, x : x + 96] for y, x in corners for photo in photos])

    def run(batch: torch.Tensor) -> Requests:
        return mean_squares(model, layers, (batch - 0.45) / 0.225, keep=1)[:, None]

    other_traffic = {
        "one scene": run(crops[::2]),
        "night": run(crops[:16] * 0.1),
        "black and white": run((crops[:16] > 0.4).float()),
        "blank": run(torch.full_like(crops[:1], 0.45)),
        "noise": run(torch.rand_like(crops[:4])),
    }
    faults = {}
    for fault, change in FAULTS.items():
        for layer in ("layer1.0", "layer3.0"):
            with hooked(model, layer, change):
                faults[fault, layer] = run(crops)
    return Recording(layers, run(crops), other_traffic, faults)


def samples(pool: Requests, requests: int, chance: np.random.Generator) -> NDArray[np.float64]:
    """By sample and layer: the median rms. It takes more requests if their steps are too few."""
    requests = max(requests, math.ceil(LEAST_STEPS / pool.shape[1]))
    found = []
    for chosen in chance.integers(len(pool), size=(SAMPLES, requests)):
        steps = pool[chosen].reshape(-1, pool.shape[2])
        kept = steps[chance.permutation(len(steps))[:100]]  # about as many as an agent keeps
        found.append(np.sort(kept, axis=0)[len(kept) // 2])
    return np.asarray(np.sqrt(found))


def replica(number: int, layers: Sequence[str], rms: NDArray[np.float64]) -> Replica:
    history = [Layer(name=name, rms=row) for name, row in zip(layers, rms.T.tolist(), strict=True)]
    return Replica(Worker(id=str(number)), Model(name="model", step_kind="alike", layers=history))


def blamed(recording: Recording, odd: Requests, peers: int, requests: int) -> list[list[str]]:
    """The layers named in each of ROUNDS fleets, in which one replica has served `odd`."""
    chance = np.random.default_rng(0)
    pools = [samples(odd, requests, chance)]
    pools += [samples(recording.usual, requests, chance)] * (peers - 1)
    fleets = (
        [replica(n, recording.layers, chance.choice(pool, WINDOWS)) for n, pool in enumerate(pools)]
        for _ in range(ROUNDS)
    )
    return [[outlier.tensor for outlier in diverging_layers(fleet)] for fleet in fleets]


def show(name: str, recording: Recording) -> None:
    def row(label: str, odd: Requests, counts: Callable[[list[str]], bool]) -> None:
        shares = (np.mean(list(map(counts, blamed(recording, odd, *fleet)))) for fleet in FLEETS)
        print(f"  {label:42}", *(f"{share:7.0%}" for share in shares))

    print(f"\n{name}\n{' replicas x requests in a sample':44}", end="")
    print("", *(f"{f'{peers}x{requests}':>7}" for peers, requests in FLEETS))
    print(" false alarms")
    for traffic, pool in {"the same traffic": recording.usual, **recording.other_traffic}.items():
        row(traffic, pool, bool)
    print(" faults named by their layer")
    for (fault, layer), pool in recording.faults.items():
        row(f"{layer}: {fault}", pool, [layer].__eq__)


def main() -> None:
    torch.manual_seed(0)
    blocks = [f"transformer.h.{block}" for block in range(6)]
    gpt2 = tokens_of("distilbert/distilgpt2", [*blocks, "lm_head"], [blocks[0], blocks[3]])
    show("distilgpt2, decode steps", decoding(gpt2))
    show("distilgpt2, whole prompts", whole_prompts(gpt2))
    # A decoder layer in vLLM returns its MLP's output first, apart from the residual stream.
    mlps = [f"model.layers.{block}.mlp" for block in range(30)]
    smol = tokens_of("HuggingFaceTB/SmolLM2-135M-Instruct", mlps, [mlps[15]])
    show("SmolLM2-135M, decode steps", decoding(smol))
    show("ResNet-18", resnet18())


if __name__ == "__main__":
    main()
