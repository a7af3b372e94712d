"""One run of a canary: what it leaves on the devices, and how that reaches the host."""

import hashlib
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensortap.tensors.canary.history import Result
from tensortap.tensors.canary.sketch import log_probabilities
from tensortap_proto.canaries import Run

_METHOD = b"1"  # Change it with the sketch, so that agents that differ in it are not compared.
_FEWEST_FOR_LOSS = 8
_MOST_LAYERS = 128
_MOST_INPUT_ELEMENTS = 2**20
_EPSILONS = {"tfloat32": 2.0**-10}


class Recording:
    """What one run of a canary has produced so far.

    Keep it until the next run. The agent's threads must not be the ones to free its tensors.
    """

    def __init__(self, tokens: Sequence[int] = (), text: int = 0) -> None:
        """The first `text` of a language model's `tokens` are plain text."""
        self.tokens, self._text = list(tokens), text
        self.sketches: dict[str, Tensor] = {}
        self.adapters: tuple[str, ...] = ()
        self._input = hashlib.blake2b(_METHOD + repr(self.tokens).encode(), digest_size=8)
        self._inputs: list[Tensor] = []
        self._dtypes: set[str] = set()
        self._vocabulary = 0
        self._scores: dict[int, float] = {}  # log-probabilities, by their token's position
        self._device_scores: dict[int, Tensor] = {}  # by the first one's
        self._copies: list[Tensor] = []

    def add_input(self, name: str, value: object) -> None:
        if isinstance(value, Tensor):
            name += repr((tuple(value.shape), value.dtype))
            part = value.reshape(-1)[:_MOST_INPUT_ELEMENTS]
            self._inputs.append(part.clone(memory_format=torch.contiguous_format).view(torch.uint8))
        else:
            name += repr(value)
        self._input.update(ascii(name).encode())

    def add_dtype(self, dtype: object) -> None:
        self._dtypes.add(str(dtype).removeprefix("torch."))

    def add_arithmetic(self, tensor: Tensor) -> None:
        """Note how a layer's output was computed, which its own dtype does not tell."""
        kind = tensor.device.type
        self.add_dtype(tensor.dtype)
        if torch.is_autocast_enabled(kind):
            self.add_dtype(torch.get_autocast_dtype(kind))
        if tensor.dtype == torch.float32:
            self.add_dtype(_float32_arithmetic(kind))

    def add_logits(self, position: int, logits: Tensor) -> None:
        """A row for each position from `position` on, which predicts the token after it."""
        if following := self.tokens[position + 1 :][: len(logits)]:
            self._vocabulary = logits.shape[-1]
            scores = log_probabilities(logits[: len(following)], following)
            self._device_scores[position + 1] = scores

    def add_scores(self, position: int, scores: Iterable[float], vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._scores.update(enumerate(map(float, scores), position))

    def finish(self, rows: int = 0) -> Callable[[], Result | None]:
        """Start the copies to the host. What this returns gives the result once they are there."""
        names = list(self.sketches)
        stride = math.ceil(len(names) / _MOST_LAYERS) or 1  # as with a probe on every leaf
        names = names[::-stride][::-1]
        sketches = {name: self._copy(self.sketches[name]) for name in names}
        device_scores = {first: self._copy(one) for first, one in self._device_scores.items()}
        inputs = list(map(self._copy, self._inputs))
        tensors = (*self.sketches.values(), *self._device_scores.values(), *self._inputs)
        # A stream keeps its order, so a device's last copy says that the others have arrived.
        devices = {tensor.device for tensor in tensors}
        seals = [self._copy(torch.ones(1, dtype=torch.uint8, device=one)) for one in devices]
        dtype = max(sorted(self._dtypes), key=_epsilon, default="float32")
        digest, scores, text, vocabulary = self._input, self._scores, self._text, self._vocabulary
        adapters = self.adapters

        def arrived() -> Result | None:
            if not all(seal[0] for seal in seals):
                return None
            for array in inputs:
                digest.update(array.tobytes())
            for first, array in device_scores.items():
                scores.update(enumerate(array.tolist(), first))
            digest.update(ascii([sorted(scores), adapters]).encode())
            plain = [score for position, score in scores.items() if position < text]
            loss = -statistics.fmean(plain) if len(plain) >= _FEWEST_FOR_LOSS else None
            run = Run(
                sketches={name: tuple(array.tolist()) for name, array in sketches.items()},
                rows=rows,
                log_probabilities=tuple(scores[position] for position in sorted(scores)),
                loss=loss,
            )
            size = 0 if loss is None else vocabulary
            return Result(int.from_bytes(digest.digest()), dtype, size, run, adapters)

        return arrived

    def _copy(self, tensor: Tensor) -> NDArray[Any]:
        if not tensor.is_cuda:
            return tensor.detach().cpu().numpy()
        pinned = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._copies.append(pinned.copy_(tensor.detach(), non_blocking=True))
        return np.asarray(pinned.numpy())


def local(tensor: Tensor) -> Tensor | None:
    """This rank's part of a tensor, if that is dense and has values."""
    if hasattr(tensor, "to_local"):  # a DTensor
        tensor = tensor.to_local()
    if hasattr(tensor, "trigger_wait"):  # a collective's result; only the stream waits
        tensor = tensor.trigger_wait()
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return tensor.detach() if dense and tensor.numel() and not tensor.is_meta else None


def _float32_arithmetic(device: str) -> str:
    backend = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:  # before torch 2.9
        precision = torch.get_float32_matmul_precision()
    coarser = {"tf32": "tfloat32", "high": "tfloat32", "bf16": "bfloat16", "medium": "bfloat16"}
    return coarser.get(precision, "float32")


def _epsilon(dtype: str) -> float:
    """A name that torch lacks is a quantisation's, and coarser than any of its own."""
    found = getattr(torch, dtype, None)
    if isinstance(found, torch.dtype) and found.is_floating_point:
        return float(torch.finfo(found).eps)
    return _EPSILONS.get(dtype, 1.0)
