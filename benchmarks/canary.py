"""Whether a canary names a fault's layer and lets sound variants pass, and what it costs.

Each case is a fresh watch on a real model. The collector's own comparison sets it against the sound
model, as it would against a peer. Needs the `dev` extra.

    python -m benchmarks.canary [MODEL ...]

A fault counts only if the right block is named. The tolerance was chosen on SmolLM2 and its faults,
so the other models' are first scores. Threads and batch shape change no bit on a CPU, so those two
sound variants say little about a GPU.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import tensortap as tap
from tensortap.tensors.canary.pace import RUNS, SHARE
from tensortap.tensors.watch import runner_of
from tensortap_collector.analyze.canaries import compare_models
from tensortap_proto.canaries import distance, read_runs
from tensortap_proto.fleet_pb2 import Model


@dataclass(frozen=True)
class Subject:
    source: str
    kind: str  # of Transformers' auto classes
    blocks: str
    block: int  # that gets the faults
    attention: str  # this and the next are within a block
    projection: str
    shape: tuple[int, ...] = ()  # of an image, if it takes no text

    def faulty(self, model: Any, part: str = "") -> Any:
        return model.get_submodule(f"{self.blocks}.{self.block}.{part}".rstrip("."))


# The tolerance was chosen on the first alone.
SUBJECTS = {
    "smollm2": Subject(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        "model.layers",
        11,
        "self_attn",
        "mlp.down_proj",
    ),
    "distilgpt2": Subject(
        "distilbert/distilgpt2", "AutoModelForCausalLM", "transformer.h", 3, "attn", "mlp.c_proj"
    ),
    "t5": Subject(
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        "decoder.block",
        2,
        "layer.0.SelfAttention",
        "layer.2.DenseReluDense.wo",
    ),
    "minilm": Subject(
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        "encoder.layer",
        4,
        "attention.self",
        "output.dense",
    ),
    "dinov2": Subject(
        "facebook/dinov2-small",
        "AutoModel",
        "encoder.layer",
        7,
        "attention",
        "mlp.fc2",
        (1, 3, 112, 112),
    ),
}


class Case(NamedTuple):
    name: str
    change: Callable[[Any], object]
    layer: str | None = None  # where the fault is; None for a sound variant


def _alter(module: Any, change: Callable[[Tensor], Tensor]) -> None:
    def hook(module: Any, arguments: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)


def _shuffle(weight: Tensor) -> None:
    weight.data.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))


def _scale_attention(attention: Any) -> None:
    """Where a model has no scale to set, larger queries do the same."""
    if hasattr(attention, "scaling"):
        attention.scaling *= 1.05
    else:
        _alter(next(one for name, one in attention.named_modules() if name[:1] == "q"), _larger)


def _larger(tensor: Tensor) -> Tensor:
    return 1.05 * tensor


def _in_larger_batch(model: Any) -> None:
    """Each matrix product gets three times the rows, as beside other requests."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            usual = module.forward
            vars(module)["forward"] = lambda x, usual=usual: usual(torch.cat([x] * 3))[: len(x)]


def _take_neighbours_values(model: Any) -> None:
    """The built-in canary is one sequence, so its own second half stands for the next request."""
    for layer in model.model.layers:
        _alter(layer.self_attn.v_proj, lambda values: values.roll(values.shape[1] // 2, 1))


def _set_rope(model: Any, change: Callable[[Tensor], Tensor]) -> None:
    table = model.model.rotary_emb.inv_freq
    table.copy_(change(table))


def cases(subject: Subject, *, is_tuned: bool) -> Iterator[Case]:
    at, first, part = f"{subject.blocks}.{subject.block}", f"{subject.blocks}.0", subject.faulty

    def inside(change: Callable[[Tensor], Tensor]) -> Callable[[Any], None]:
        return lambda model: _alter(part(model, subject.projection), change)

    yield Case("eager attention", lambda model: model.set_attn_implementation("eager"))
    yield Case("two threads", lambda model: torch.set_num_threads(2))
    yield Case("larger batch", _in_larger_batch)
    yield Case("train mode", lambda model: model.train())
    yield Case("bfloat16", lambda model: model.bfloat16())
    yield Case("float16", lambda model: model.half())
    if is_tuned:
        yield Case("wrong RoPE base", lambda model: _set_rope(model, lambda t: t**0.8), first)
        yield Case("RoPE frequencies zero", lambda m: _set_rope(m, torch.zeros_like), first)
        yield Case("values of the next request", _take_neighbours_values, first)
    yield Case("attention scale +5%", lambda m: _scale_attention(part(m, subject.attention)), at)
    yield Case("one channel lost", inside(lambda x: x.index_fill(-1, torch.tensor([7]), 0)), at)
    yield Case("shuffled weights", lambda m: _shuffle(part(m, subject.projection).weight), at)
    yield Case("noise", inside(lambda x: x + x.std() * torch.randn_like(x)), at)
    if not is_tuned:
        yield Case("two tokens swapped", inside(_swap_tokens), at)
        yield Case("one token's row lost", inside(lambda x: _without(x, 9)), at)
        yield Case("a projection 1% too large", inside(lambda x: 1.01 * x), at)
        yield Case("a projection rounded to fp8", inside(_through_fp8), at)
        yield Case("one value's sign flipped", inside(_flip_sign), at)


def _swap_tokens(x: Tensor) -> Tensor:
    return x[:, [0, 1, 2, 4, 3, *range(5, x.shape[1])]]


def _without(x: Tensor, token: int) -> Tensor:
    return x.index_fill(1, torch.tensor([token]), 0)


def _through_fp8(x: Tensor) -> Tensor:
    return x.to(torch.float8_e5m2).to(x.dtype)


def _flip_sign(x: Tensor) -> Tensor:
    x[0, 5, 100] *= -1
    return x


def record(subject: Subject, model: Any) -> Model:
    canary: Any = True
    if subject.shape:
        image = torch.rand(subject.shape, generator=torch.Generator().manual_seed(0))
        canary = lambda: model(image)  # noqa: E731
    described = Model()
    with tap.watch(model, canary=canary, checksums=False) as watch:
        runner_of(watch).describe(described, sent=())
    return described


def cost(subject: Subject, model: Any) -> float:
    """The seconds of a round, as the schedule has charged them."""
    image = torch.zeros(subject.shape)
    canary: Any = (lambda: model(image)) if subject.shape else True
    with tap.watch(model, canary=canary, checksums=False) as watch:
        rounds: Any = runner_of(watch).canary.rounds()
        times = []
        for _ in range(3):
            began = time.thread_time()
            rounds._round()
            times.append(time.thread_time() - began)
    return min(times)


def score(name: str, save: Path | None) -> None:
    subject = SUBJECTS[name]
    torch.set_num_threads(1)
    model = getattr(transformers, subject.kind).from_pretrained(subject.source, dtype=torch.float32)
    sound = record(subject, model)
    seconds = cost(subject, model)
    print(f"\n{name}: a round of {RUNS} runs takes {seconds:.3f} s of CPU,")
    print(
        f"so one comes every {seconds / SHARE:.0f} s. It sends {sound.canary.ByteSize():,} bytes."
    )
    print(f"Its loss is {read_runs(sound.canary)[0].loss}.\n")
    print("| case | verdict | layer named | error there | largest error | loss | right |")
    print("| --- " * 7 + "|")
    for case in cases(subject, is_tuned=name == "smollm2"):
        torch.manual_seed(0)
        torch.set_num_threads(1)
        case.change(changed := copy.deepcopy(model))
        found = record(subject, changed)
        print(_row(case, sound, found), flush=True)
        if save:
            (save / f"{name} {case.name}.pb").write_bytes(found.SerializeToString())
    if save:
        (save / f"{name} sound.pb").write_bytes(sound.SerializeToString())


def _row(case: Case, sound: Model, found: Model) -> str:
    if not found.canary.runs:
        return f"| {case.name} | did not run | | | | | NO |"
    comparison = compare_models(found, sound)
    ours, theirs = read_runs(found.canary)[-1], read_runs(sound.canary)[-1]
    errors = {name: distance(one, theirs.sketches[name]) for name, one in ours.sketches.items()}
    expected = ("differs", case.layer) if case.layer else ("same", "")
    cells = (
        case.name,
        comparison.verdict,
        comparison.layer,
        f"{errors[case.layer]:.2g}" if case.layer else "",
        f"{max(errors.values()):.2g}",
        "" if ours.loss is None else f"{ours.loss:.2f}",
        "yes" if (comparison.verdict, comparison.layer) == expected else "NO",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.canary", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(SUBJECTS))
    parser.add_argument("--save", type=Path, help="a folder for each case's Model message")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(SUBJECTS):
        parser.error(f"no model is named {min(unknown)!r}")
    if arguments.save:
        arguments.save.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    for name in arguments.models or SUBJECTS:
        score(name, arguments.save)


if __name__ == "__main__":
    main()
