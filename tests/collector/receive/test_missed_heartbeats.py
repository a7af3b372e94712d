"""A heartbeat that an overloaded collector answers too late must not count against its worker."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry

from tensortap_collector.receive import fleet_service
from tensortap_collector.receive.fleet_service import FleetService

pytestmark = pytest.mark.anyio


class Stalled:
    """A call that stands still at one `stage`, and the listener that it goes to."""

    def __init__(self, stage):
        self._stage, self._stands, self.misses = stage, asyncio.Event(), 0

    async def read(self):
        await self._pass("read")
        return b""

    async def beat(self, _heartbeat):
        await self._pass("store")

    def missed(self):
        self.misses += 1

    async def give_up(self):
        service = FleetService(self, CollectorRegistry(), max_request_bytes=99)
        call = asyncio.create_task(service._receive("grpc", self.read))
        await self._stands.wait()
        call.cancel()
        await asyncio.wait([call])

    async def _pass(self, stage):
        if stage == self._stage:
            self._stands.set()
            await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("stage", "frozen_seconds", "misses"),
    [("store", 0, 1), ("read", 3600, 1), ("read", 0, 0)],
    ids=["while it is stored", "as soon as its turn comes", "with its body long overdue"],
)
async def test_a_sender_that_gives_up_is_missed_unless_it_had_frozen(
    stage, frozen_seconds, misses, monkeypatch
):
    monkeypatch.setattr(fleet_service, "_FROZEN_SECONDS", frozen_seconds)
    await (call := Stalled(stage)).give_up()
    assert call.misses == misses
