"""Puts back what a run of a model changes."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MOST_SAVED_BYTES = 2**28


class Keeper:
    """Learns from the first round what a canary touches, and leaves all else alone after that.

    To put something back also undoes what another thread has done to it meanwhile.
    """

    def __init__(self) -> None:
        self.touches_model = False  # in the latest round
        self.lost = ""  # a buffer that was written to, and is too large to be saved
        self._generators: set[str] | None = None
        self._written: set[str] | None = None

    def learn_again(self) -> None:
        """A round that failed half-way has not shown all that it touches."""
        self._generators = self._written = None

    @contextlib.contextmanager
    def random_state(self, gpus: list[torch.device]) -> Iterator[None]:
        generators: dict[str, tuple[Any, Any]] = {
            "python": (random.getstate, random.setstate),
            "numpy": (np.random.get_state, np.random.set_state),
        }
        own = [torch.default_generator, *(torch.cuda.default_generators[g.index] for g in gpus)]
        generators |= {str(one.device): (one.get_state, one.set_state) for one in own}
        known = generators if self._generators is None else self._generators & generators.keys()
        before = {name: generators[name][0]() for name in known}
        try:
            yield
        finally:
            drawn = {n for n, old in before.items() if _bytes(old) != _bytes(generators[n][0]())}
            for name in drawn:
                generators[name][1](before[name])
            if self._generators is None:
                self._generators = drawn

    @contextlib.contextmanager
    def model_state(self, model: nn.Module) -> Iterator[None]:
        """Also turns dropout and a batch norm's learning off meanwhile."""
        saved = [_Attributes(module) for module in model.modules()]
        buffers = self._save_buffers(model)
        training = [one.module for one in saved if one.module.training]
        for module in training:  # Not with eval(), in which some modules merge their weights.
            module.training = False
        try:
            yield
        finally:
            changed = sum(one.restore() for one in saved)
            for module in training:
                module.training = True
            written = self._restore_buffers(buffers)
            self.touches_model = bool(changed or training or written)

    def _save_buffers(self, model: nn.Module) -> list[tuple[str, Tensor, int, Tensor | None]]:
        saved, room = [], _MOST_SAVED_BYTES
        for name, buffer in model.named_buffers():
            wanted = self._written is None or name in self._written
            if wanted and not nn.parameter.is_lazy(buffer):
                size = buffer.numel() * buffer.element_size()
                copy = buffer.detach().clone() if size <= room else None
                room -= 0 if copy is None else size
                saved.append((name, buffer, _version(buffer), copy))
        return saved

    def _restore_buffers(self, saved: list[tuple[str, Tensor, int, Tensor | None]]) -> set[str]:
        written = set()
        for name, buffer, version, copy in saved:
            # Writes to an inference tensor are not counted.
            unknown = buffer.is_inference() and copy is not None and buffer.is_contiguous()
            if not unknown and _version(buffer) == version:
                continue
            written.add(name)
            if copy is None:
                self.lost = name
            else:
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.resize_as_(copy).copy_(copy)
        if self._written is None:
            self._written = written
        return written


class _Attributes:
    """A module may keep tensors from call to call, such as a RoPE table for the longest input."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._own, self._buffers = dict(vars(module)), dict(module._buffers)
        self._parameters = dict(module._parameters)

    def restore(self) -> bool:
        """Not where only a flag or a weight has changed, as when a first call repacks weights."""
        module = self.module
        pairs = ((vars(module), self._own), (module._buffers, self._buffers))
        if not any(_has_new_tensor(*pair) for pair in pairs):
            return False
        if _has_new_tensor(module._parameters, self._parameters):
            return False
        for now, before in pairs:
            now.update(before)
            for name in now.keys() - before.keys():
                del now[name]
        return True


def _has_new_tensor(now: dict[str, Any], before: dict[str, Any]) -> bool:
    return any(
        _holds_tensors(value) or _holds_tensors(before.get(name))
        for name, value in tuple(now.items())
        if value is not before.get(name)
    )


def _holds_tensors(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _bytes(state: object) -> bytes:
    return state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)
