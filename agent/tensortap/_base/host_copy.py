"""Brings a small tensor to the host with no wait, for a thread that may not call CUDA."""

import threading
from collections import deque
from typing import Any

_NOT_YET = -(2**24)  # no token id and no entropy

# Freeing pinned memory calls CUDA, so only a thread that starts a copy does that.
_pinned: deque[tuple["HostCopy", Any]] = deque()
_reading = threading.RLock()


class HostCopy:
    """The values of a one-dimensional int64 or float32 tensor, as they were at this call."""

    def __init__(self, tensor: Any) -> None:
        self._values: list[Any] | None = None
        if tensor.device.type == "cpu":
            self._values = tensor.tolist()
            return
        try:
            host = tensor.new_full(tensor.shape, _NOT_YET, device="cpu", pin_memory=True)
            host.copy_(tensor.detach(), non_blocking=True)
        except RuntimeError as error:
            raise ValueError(f"a tensor on {tensor.device} cannot be read with no wait") from error
        self._view = host.numpy()
        if _reading.acquire(blocking=False):
            try:
                while _pinned and _pinned[0][0].values() is not None:
                    _pinned.popleft()
            finally:
                _reading.release()
        _pinned.append((self, host))

    def values(self) -> list[Any] | None:
        """None until they have all arrived."""
        if self._values is None:
            with _reading:
                if self._values is None and _NOT_YET not in self._view:
                    self._values = self._view.tolist()
                    del self._view
        return self._values
