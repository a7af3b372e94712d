"""Finds the activations in whatever a module returns. torch.compile traces this."""

from typing import Any

import torch

_MOST = 8
_DEEPEST = 3
# Old-style caches are tuples of tensors that grow with the sequence, and are checked as they fill.
_CACHES = ("past_key_values", "cache")


def activations(output: Any) -> list[tuple[str, torch.Tensor]]:
    """The floating-point tensors, each with a suffix for its name, such as `[1]` or `.logits`."""
    found: list[tuple[str, torch.Tensor]] = []
    _search(output, "", 0, found)
    return found


def _search(value: Any, path: str, depth: int, found: list[tuple[str, torch.Tensor]]) -> None:
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and len(found) < _MOST:
            found.append((path, value))
    elif depth == _DEEPEST or len(found) == _MOST:
        return
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value[:_MOST]):
            _search(item, f"{path}[{index}]", depth + 1, found)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _CACHES:
                _search(item, f"{path}.{key}", depth + 1, found)
    elif hasattr(type(value), "__dataclass_fields__"):
        for key in type(value).__dataclass_fields__:
            if key not in _CACHES:
                _search(getattr(value, key, None), f"{path}.{key}", depth + 1, found)
