import asyncio

import pytest
from prometheus_client import CollectorRegistry

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.receive.admission import Overloaded, Receiver, Unavailable


class SlowKeeper:
    def __init__(self):
        self.go_on = asyncio.Event()

    async def keep(self, signal, payload):
        await self.go_on.wait()
        return payload


def receiver_with_one_slot(keeper, **limits):
    return Receiver(keeper, CollectorRegistry(), max_request_bytes=99, max_concurrent=1, **limits)


async def read():
    return b"body"


def test_requests_wait_unread_and_those_beyond_the_queue_are_turned_away():
    reads = []

    async def counted_read():
        reads.append(1)
        return b"body"

    async def scenario():
        keeper = SlowKeeper()
        receiver = receiver_with_one_slot(keeper, max_waiting=1, wait_seconds=60)
        first, second, third = (
            asyncio.create_task(receiver.receive(Signal.LOGS, "grpc", counted_read))
            for _ in range(3)
        )
        with pytest.raises(Overloaded):
            await third
        assert len(reads) == 1
        keeper.go_on.set()
        assert await asyncio.gather(first, second) == [b"body", b"body"]

    asyncio.run(scenario())


def test_waiting_is_bounded_and_a_cancelled_request_frees_its_slot():
    async def scenario():
        keeper = SlowKeeper()
        receiver = receiver_with_one_slot(keeper, wait_seconds=0.05)
        stuck = asyncio.create_task(receiver.receive(Signal.LOGS, "grpc", read))
        await asyncio.sleep(0)
        with pytest.raises(Overloaded):
            await receiver.receive(Signal.LOGS, "grpc", read)
        stuck.cancel()
        await asyncio.wait([stuck])
        keeper.go_on.set()
        assert await receiver.receive(Signal.LOGS, "grpc", read) == b"body"

    asyncio.run(scenario())


def test_a_sender_that_freezes_loses_its_slot():
    async def scenario():
        keeper = SlowKeeper()
        keeper.go_on.set()
        receiver = receiver_with_one_slot(keeper, read_seconds=0.05)
        with pytest.raises(Unavailable, match="did not arrive"):
            await receiver.receive(Signal.LOGS, "http", asyncio.Event().wait)
        assert await receiver.receive(Signal.LOGS, "http", read) == b"body"

    asyncio.run(scenario())
