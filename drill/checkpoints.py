"""Each PyTorch replica's own folder of distilgpt2, sound or changed."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.engines.models import GPT, download

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"


def prepare(directory: Path) -> Path:
    directory.mkdir(parents=True)
    for file in download(GPT).glob("*.*"):
        (directory / file.name).symlink_to(file)
    return directory


def change(directory: Path, name: object, *arguments: object) -> None:
    """Replaces a link by a changed file, so the download stays as it is."""
    _CHANGES[str(name)](directory, *arguments)


def _configure(directory: Path, name: str, value: float) -> None:
    file = directory / _CONFIG
    config = json.loads(file.read_text()) | {name: value}
    file.unlink()
    file.write_text(json.dumps(config))


def _rewrite(directory: Path, edit: Callable[[dict[str, Any]], None]) -> None:
    file = directory / _WEIGHTS
    weights = load_file(file)
    edit(weights)
    file.unlink()
    save_file(weights, file, metadata={"format": "pt"})


def _flip_bit(directory: Path, parameter: str, position: int) -> None:
    def flip(weights: dict[str, Any]) -> None:
        weights[parameter].reshape(-1).view(np.int32)[position] ^= 1

    _rewrite(directory, flip)


def _shuffle_rows(directory: Path, seed: int) -> None:
    def shuffle(weights: dict[str, Any]) -> None:
        rng = np.random.default_rng(seed)
        for name in sorted(name for name in weights if name.endswith("c_proj.weight")):
            weights[name] = rng.permutation(weights[name])

    _rewrite(directory, shuffle)


def _fine_tune(directory: Path) -> None:
    """A sound new version, whose matrices all differ a little."""

    def nudge(weights: dict[str, Any]) -> None:
        for name in (name for name in weights if name.endswith(".weight")):
            weights[name] = weights[name] * np.float32(1.002)

    _rewrite(directory, nudge)


_CHANGES: dict[str, Callable[..., None]] = {
    "configure": _configure,
    "flip_bit": _flip_bit,
    "shuffle_rows": _shuffle_rows,
    "fine_tune": _fine_tune,
}
