"""Brings a small tensor to the host with no wait, for a thread that may not call CUDA."""

from typing import Any

_NOT_YET = -(2**24)  # no token id and no entropy

# Freeing pinned memory calls CUDA, so only a thread that starts a copy does that.
_pinned: list[tuple["HostCopy", Any]] = []


class HostCopy:
    """The values of a one-dimensional int32, int64 or float32 tensor, as they were at this call."""

    def __init__(self, tensor: Any) -> None:
        self._values: list[Any] | None = None
        if tensor.device.type == "cpu":
            self._values = tensor.tolist()
            return
        host = tensor.new_full(tensor.shape, _NOT_YET, device="cpu", pin_memory=True)
        self._view = host.numpy()
        host.copy_(tensor.detach(), non_blocking=True)
        for entry in [entry for entry in _pinned if entry[0]._values is not None]:
            _pinned.remove(entry)
        _pinned.append((self, host))

    def values(self) -> list[Any] | None:
        """None until they have all arrived."""
        if self._values is None and _NOT_YET not in self._view:
            values = self._view.tolist()
            del self._view
            self._values = values
        return self._values
