"""Holds concurrent small requests for a moment, so that they go on together.

They then share one call to Redis, and are analyzed one after another while that code is still in
the processor's caches.
"""

import asyncio
from collections.abc import Callable


class Convoy:
    """A gate that lets concurrent requests through together. Use `async with` around their work.

    A convoy leaves once it has as many requests as have been in progress together since the last
    one left, or after `seconds`. So a lone sender is never held, and steady senders wait only for
    each other. Nor is anyone held while `is_crowded`, which says that other requests are waiting
    for these to end.
    """

    def __init__(
        self, seconds: float = 0.02, *, is_crowded: Callable[[], bool] = lambda: False
    ) -> None:
        self._seconds = seconds
        self._is_crowded = is_crowded
        self._held: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._in_progress = self._expected = 0

    async def __aenter__(self) -> None:
        loop = asyncio.get_running_loop()
        self._in_progress += 1
        self._expected = max(self._expected, self._in_progress)
        self._held.append(released := loop.create_future())
        if len(self._held) >= self._expected or self._is_crowded():
            self._release()
        elif self._timer is None:
            self._timer = loop.call_later(self._seconds, self._release)
        try:
            await released
        except asyncio.CancelledError:
            self._in_progress -= 1
            raise

    async def __aexit__(self, *_: object) -> None:
        self._in_progress -= 1

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, [], None
        self._expected = self._in_progress
        for released in held:
            if not released.cancelled():
                released.set_result(None)
