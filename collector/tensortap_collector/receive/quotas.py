"""How many requests may come in a second, and how many bytes may be worked on at once."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable


class Rate:
    """A token bucket that holds one second's worth."""

    def __init__(self, per_second: float, *, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_second = per_second
        self._clock = clock
        self._tokens = self._capacity = max(per_second, 1)
        self._filled = clock()

    def admit(self) -> bool:
        now = self._clock()
        self._tokens = min(self._tokens + (now - self._filled) * self.per_second, self._capacity)
        self._filled = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Room:
    """Lends out `capacity` bytes in order of arrival. What is larger has it all, alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._free = capacity
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        size = min(size, self._capacity)
        async with self._turn:
            while self._free < size:
                self._freed.clear()
                await self._freed.wait()
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            self._freed.set()
