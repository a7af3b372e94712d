import asyncio

import pytest

from tensortap_collector.receive.convoy import Convoy

pytestmark = pytest.mark.anyio

NEVER = 3600


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def send(convoy, entered, name):
    async with convoy:
        entered.append(name)
        await turns(5)


async def test_a_lone_sender_is_never_held():
    convoy, entered = Convoy(NEVER), []
    for name in "abc":
        await send(convoy, entered, name)
    assert entered == list("abc")


async def test_a_request_that_meets_another_waits_for_the_next():
    convoy, entered = Convoy(NEVER), []
    first, second = (asyncio.create_task(send(convoy, entered, name)) for name in "ab")
    await first
    await turns(20)
    assert entered == ["a"]
    await asyncio.gather(second, send(convoy, entered, "c"))
    assert sorted(entered) == list("abc")


async def test_a_convoy_leaves_without_a_sender_that_has_gone():
    convoy, entered = Convoy(0.001), []
    tasks = [asyncio.create_task(send(convoy, entered, name)) for name in "abc"]
    await turns(1)
    tasks[1].cancel()
    await asyncio.wait(tasks)
    assert entered == ["a", "c"]


async def test_nobody_is_held_while_others_wait_for_a_slot():
    convoy, entered = Convoy(NEVER, is_crowded=lambda: True), []
    await asyncio.gather(*(send(convoy, entered, name) for name in "ab"))
    assert entered == list("ab")
