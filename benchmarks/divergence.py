"""How often the comparison of replicas names a real fault, and how often it blames mere traffic.

Each model runs once on every input, healthy and with each fault. A window is then a random sample
of those requests, so thousands of fleets cost no more runs. Needs the `dev` extra.

    python -m benchmarks.divergence
"""

import argparse
import contextlib
import importlib
import inspect
import json
import pydoc_data.topics
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tensortap_collector.analyze.replicas import Replica, diverging_layers
from tensortap_collector.analyze.replicas.layers import WINDOWS
from tensortap_proto.fleet_pb2 import Layer, Model
from tensortap_proto.stored_pb2 import Worker

Requests: TypeAlias = NDArray[np.float64]  # by request and layer: the sum of squares, and the count
Change: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

FLEETS = [(peers, requests) for peers in (3, 8, 50) for requests in (1, 10, 200)]
ROUNDS = 100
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


def outputs_of(model: Any, layers: Sequence[str], batch: torch.Tensor) -> list[torch.Tensor]:
    squares: list[torch.Tensor] = []
    with contextlib.ExitStack() as stack, torch.inference_mode():
        for layer in layers:
            stack.enter_context(hooked(model, layer, lambda o: squares.append(o.double() ** 2)))
        model(batch)
    return squares


def distilgpt2() -> Recording:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    layers = [*(f"transformer.h.{block}" for block in range(6)), "lm_head"]
    chance, length = random.Random(0), 40

    def run(text: str, prompts: int, lengths: range = range(8, length)) -> Requests:
        """The model is causal, so one run gives a request of each length."""
        starts = random.Random(0).sample(range(len(text) - 300), prompts)
        batch = torch.tensor([tokenize(text[at : at + 300]).input_ids[:length] for at in starts])
        sums = [
            torch.stack([square.sum(2), torch.ones_like(square).sum(2)], 2).cumsum(1)
            for square in outputs_of(model, layers, batch)
        ]
        return torch.stack(sums, 2)[:, lengths].flatten(0, 1).numpy()

    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    numbers = json.dumps([round(chance.gauss(0, 99), 2) for _ in range(999)])
    usual, first_tokens = run(prose, 8), run(prose, 8, range(1))
    decode_only = usual - first_tokens.repeat(len(usual) // len(first_tokens), axis=0)
    other_traffic = {
        "prompts of 1 to 3 tokens": run(prose, 6, range(3)),
        "prompts of 4 to 8 tokens": run(prose, 6, range(3, 8)),
        "only the longest prompts": run(prose, 6, range(length - 1, length)),
        "decode steps only": decode_only,
        "code": run(inspect.getsource(argparse), 6),
        "numbers": run(numbers, 4),
        "Chinese characters": run("".join(chr(chance.randrange(19968, 21000)) for _ in numbers), 4),
        "one repeated word": run("again " * 200, 1),
    }
    faults = {}
    for fault, change in FAULTS.items():
        for layer in ("transformer.h.0", "transformer.h.3"):
            with hooked(model, layer, change):
                faults[fault, layer] = run(prose, 8)
    return Recording(layers, usual, other_traffic, faults)


def resnet18() -> Recording:
    model = importlib.import_module("tests.tensors.resnet").pretrained()
    images = importlib.import_module("sklearn.datasets").load_sample_images().images
    photos = [torch.tensor(image).permute(2, 0, 1) / 255 for image in images]
    layers = [*(f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)), "fc"]
    corners = [(y, x) for y in range(0, 330, 105) for x in range(0, 540, 135)]
    crops = torch.stack([photo[:, y : y + 96, x : x + 96] for y, x in corners for photo in photos])

    def run(batch: torch.Tensor) -> Requests:
        rows = [square.flatten(1) for square in outputs_of(model, layers, (batch - 0.45) / 0.225)]
        sums = [torch.stack([row.sum(1), torch.ones_like(row).sum(1)], 1) for row in rows]
        return torch.stack(sums, 1).numpy()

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


def replica(
    number: int, layers: Sequence[str], pool: Requests, requests: int, chance: np.random.Generator
) -> Replica:
    sums = pool[chance.integers(len(pool), size=(WINDOWS, requests))].sum(axis=1)
    rms = np.sqrt(sums[..., 0] / sums[..., 1]).T
    history = [Layer(name=name, rms=row) for name, row in zip(layers, rms, strict=True)]
    return Replica(Worker(id=str(number)), Model(name="model", layers=history))


def blamed(recording: Recording, odd: Requests, peers: int, requests: int) -> list[list[str]]:
    """The layers named in each of ROUNDS fleets, in which one replica has served `odd`."""
    chance = np.random.default_rng(0)
    pools = [odd] + [recording.usual] * (peers - 1)
    fleets = (
        [replica(n, recording.layers, pool, requests, chance) for n, pool in enumerate(pools)]
        for _ in range(ROUNDS)
    )
    return [[outlier.tensor for outlier in diverging_layers(fleet)] for fleet in fleets]


def show(name: str, recording: Recording) -> None:
    def row(label: str, odd: Requests, counts: Callable[[list[str]], bool]) -> None:
        shares = (np.mean(list(map(counts, blamed(recording, odd, *fleet)))) for fleet in FLEETS)
        print(f"  {label:42}", *(f"{share:7.0%}" for share in shares))

    print(f"\n{name + ': replicas x requests in a window':44}", end="")
    print("", *(f"{f'{peers}x{requests}':>7}" for peers, requests in FLEETS))
    print(" false alarms")
    for traffic, pool in {"the same traffic": recording.usual, **recording.other_traffic}.items():
        row(traffic, pool, bool)
    print(" faults named by their layer")
    for (fault, layer), pool in recording.faults.items():
        row(f"{layer}: {fault}", pool, [layer].__eq__)


if __name__ == "__main__":
    torch.manual_seed(0)
    for record in (distilgpt2, resnet18):
        show(record.__name__, record())
