import asyncio

from tensortap_collector.receive.admission import ByteSemaphore, TokenBucket


def test_a_rate_allows_one_seconds_burst_however_long_it_has_rested():
    now = 0.0
    rate = TokenBucket(4, clock=lambda: now)
    now = 1000.0
    assert [rate.admit() for _ in range(5)] == [True] * 4 + [False]
    now += 0.5
    assert [rate.admit() for _ in range(3)] == [True, True, False]


def test_a_rate_below_one_a_second_still_admits():
    now = 0.0
    rate = TokenBucket(0.5, clock=lambda: now)
    assert (rate.admit(), rate.admit()) == (True, False)
    now = 2.0
    assert rate.admit()


def test_small_holders_share_the_room_and_a_large_one_has_it_alone_in_its_turn():
    inside, seen = set(), []

    async def hold(room, name, size):
        async with room.holding(size):
            inside.add(name)
            await asyncio.sleep(0)
            seen.append((name, "".join(sorted(inside))))
            inside.remove(name)

    async def scenario():
        room = ByteSemaphore(10)
        sizes = {"a": 4, "b": 4, "x": 99, "c": 1, "d": 1}
        tasks = {name: asyncio.create_task(hold(room, name, n)) for name, n in sizes.items()}
        await asyncio.sleep(0)
        tasks["c"].cancel()
        await asyncio.wait(tasks.values())

    asyncio.run(scenario())
    assert seen == [("a", "ab"), ("b", "b"), ("x", "x"), ("d", "d")]
