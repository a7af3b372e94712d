"""A tensor's sketch: a few numbers that move by about its relative error, wherever that is.

Each row is split into its direction and the logarithm of its size, so that a few huge rows hide
nothing. Those are summed with fixed random signs for each position and column. All is ordinary
tensor operations on the tensor's device, and none waits for it.
"""

import functools
import math

import torch
from torch import Tensor

from tensortap_proto.canaries import SKETCH_SIZE

_FLOOR = 0.01  # of the mean size of rows
_TINY = 1e-20
_MASKED = 1e30
_MOST_ELEMENTS = 2**24


def sketch(tensor: Tensor) -> Tensor:
    """Of a whole tensor, whose rows lie along its last dimension."""
    width = tensor.shape[-1] if tensor.dim() else 1
    rows = tensor.reshape(-1, width)[: max(_MOST_ELEMENTS // width, 1)].float()
    rows = rows.masked_fill(rows < -_MASKED, 0.0)  # as a model does to logits that it rules out
    sizes = _sizes(rows)
    # A row that a ReLU has left almost empty has no direction to speak of.
    return _project(rows, sizes + _FLOOR * sizes.mean(), 0) / math.sqrt(len(rows))


def sketch_tokens(rows: Tensor, position: int) -> Tensor:
    """Of consecutive tokens. Add up a sequence's parts, and divide by the root of its length."""
    rows = rows.reshape(len(rows), -1).float()
    return _project(rows, _sizes(rows), position)


def log_probabilities(logits: Tensor, tokens: list[int]) -> Tensor:
    """Of one token for each row. They are indexed one by one, since a copy to a GPU would wait."""
    chosen = torch.stack([row[token] for row, token in zip(logits, tokens, strict=True)])
    return chosen.float() - logits.float().logsumexp(1)


def _sizes(rows: Tensor) -> Tensor:
    return rows.square().mean(1, keepdim=True).sqrt() + _TINY


def _project(rows: Tensor, sizes: Tensor, position: int) -> Tensor:
    count, width = rows.shape
    columns = _signs(width + 1, 1, rows.device)
    with torch.autocast(rows.device.type, enabled=False):
        directions = rows @ columns[1:] / (sizes * math.sqrt(width))
    positions = _signs(1 << (position + count).bit_length(), 2, rows.device)
    return ((directions + sizes.log() * columns[0]) * positions[position:][:count]).sum(0)


@functools.lru_cache(maxsize=64)
def _signs(count: int, stream: int, device: torch.device) -> Tensor:
    """From a hash, since torch's generators differ between devices and may between versions."""
    bits = torch.arange(count * SKETCH_SIZE, device=device) + stream * 0x3C6EF372
    for _ in range(3):
        bits = ((bits ^ (bits >> 15)) * 0x2C9277B5) & 0xFFFFFFFF
    return (1 - 2 * (bits >> 31)).float().reshape(count, SKETCH_SIZE)
