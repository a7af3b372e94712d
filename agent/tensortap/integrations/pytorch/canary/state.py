"""Puts back what a run of a model changes.

Random generators are the process's. Putting one back repeats what other threads drew from it during
the round.
"""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_MOST_SAVED_BYTES = 2**28


class _Saved(NamedTuple):
    name: str
    tensor: Tensor
    version: int
    values: Tensor | None


class Keeper:
    """Learns from the first round what a canary touches, and leaves all else alone after that.

    To put something back also undoes what another thread has done to it meanwhile.
    """

    def __init__(self, *, only_torch: bool) -> None:
        """With `only_torch`, whoever draws from Python's or NumPy's generator is another thread."""
        self._only_torch = only_torch
        self.touches_model = False  # in the latest round
        self.lost = ""  # a tensor that was written to, and had not been saved
        self._generators: set[str] | None = None
        self._written: set[str] = set()
        self._constant: set[str] = set()  # tensors that a round has left alone
        self._is_first = True

    def learn_again(self) -> None:
        """A round that failed half-way has not shown all that it touches."""
        self._generators, self._constant = None, set()

    @contextlib.contextmanager
    def random_state(self, gpus: list[torch.device]) -> Iterator[None]:
        generators: dict[str, tuple[Any, Any]] = {}
        if not self._only_torch:
            generators["python"] = random.getstate, random.setstate
            generators["numpy"] = np.random.get_state, np.random.set_state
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
            # A canary draws in every round. Other threads' numbers must not go on being repeated.
            self._generators = drawn

    @contextlib.contextmanager
    def model_state(self, model: nn.Module) -> Iterator[None]:
        """Also turns dropout and a batch norm's learning off meanwhile.

        Attributes and tensors go back together or not at all, since a flag may say that a table
        has been filled, or that a first call has repacked the weights.
        """
        modules = [_Attributes(module) for module in model.modules()]
        tensors, is_first = self._save_tensors(model), self._is_first
        weights = _weights(model) if is_first else None
        training = [one.module for one in modules if one.module.training]
        for module in training:  # Not with eval(), in which some modules merge their weights.
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True
            written = [one for one in tensors if self._is_written(one)]
            changed = bool(written) or any(one.has_new_tensor() for one in modules)
            self.touches_model, self._is_first = changed or bool(training), False
            self._constant |= {one.name for one in tensors} - self._written
            if changed and not (is_first and weights != _weights(model)):
                for attributes in modules:
                    attributes.restore()
                self._restore_tensors(written)

    def _save_tensors(self, model: nn.Module) -> list[_Saved]:
        saved, room, seen = [], _MOST_SAVED_BYTES, set()
        for prefix, module in model.named_modules():
            for key, tensor in (*module._buffers.items(), *vars(module).items()):
                if type(tensor) is not Tensor or tensor.is_meta or id(tensor) in seen:
                    continue
                seen.add(id(tensor))
                name, copy = f"{prefix}.{key}".lstrip("."), None
                size = tensor.numel() * tensor.element_size()
                if name not in self._constant and size <= room and _is_dense(tensor):
                    copy, room = tensor.detach().clone(), room - size
                saved.append(_Saved(name, tensor, _version(tensor), copy))
        return saved

    def _is_written(self, saved: _Saved) -> bool:
        name, tensor, version, copy = saved
        written = _version(tensor) != version
        if tensor.is_inference() and copy is not None:  # Writes to it are not counted.
            may_wait = self._is_first or tensor.is_cpu
            written = name in self._written or not (may_wait and torch.equal(tensor, copy))
        if written:
            self._written.add(name)
        return written

    def _restore_tensors(self, written: list[_Saved]) -> None:
        for name, tensor, _, copy in written:
            if copy is None:
                self.lost = name
            else:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(copy)


class _Attributes:
    """A module may keep tensors from call to call, such as a RoPE table for the longest input."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._pairs = [(own, dict(own)) for own in (vars(module), module._buffers)]

    def has_new_tensor(self) -> bool:
        return any(_has_new_tensor(*pair) for pair in self._pairs)

    def restore(self) -> None:
        for now, before in self._pairs:
            now.update(before)
            for name in now.keys() - before.keys():
                del now[name]


def _weights(model: nn.Module) -> list[tuple[int, int]]:
    weights = model.parameters()
    return [(id(one), -1 if nn.parameter.is_lazy(one) else _version(one)) for one in weights]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and 0 not in tensor.stride()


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
