"""Lets concurrent writers share one write, as databases share one sync among transactions."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

MAX_GROUP = 32


class GroupCommit(Generic[Item, Outcome]):
    """Runs one `write` at a time, of all the items that have come since the last.

    `write` returns an outcome for each item. If it raises, that error goes to all who wait, whose
    items may or may not have been written.
    """

    def __init__(self, write: Callable[[Sequence[Item]], Awaitable[Sequence[Outcome]]]) -> None:
        self._write = write
        self._waiting: list[tuple[Item, asyncio.Future[Outcome]]] = []
        self._writer: asyncio.Task[None] | None = None

    async def commit(self, item: Item) -> Outcome:
        """Returns once the item is written. If it is cancelled, the item may still be written."""
        done: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, done))
        if self._writer is None:
            self._writer = asyncio.create_task(self._drain())
        return await done

    async def _drain(self) -> None:
        try:
            while self._waiting:
                group = self._waiting[:MAX_GROUP]
                outcomes = await self._write([item for item, _ in group])
                for (_, done), outcome in zip(group, outcomes, strict=True):
                    if not done.cancelled():
                        done.set_result(outcome)
                del self._waiting[: len(group)]
        except Exception as error:  # noqa: BLE001 - it is raised in each writer
            # Those behind the group fail with it, or each group would wait out the same timeout.
            for _, done in self._waiting:
                if not done.done():
                    done.set_exception(error)
        finally:
            for _, done in self._waiting:
                done.cancel()
            self._waiting, self._writer = [], None
