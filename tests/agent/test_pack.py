"""The compressed part of a long queue."""

import sys
import threading
import time
import tracemalloc
from collections import deque

from tensortap._delivery.buffer import Batching, Buffer, Packer
from tensortap._delivery.encode import Envelope


class Taker:
    """A sender that always has room."""

    room = 1

    def put(self, batch):
        pass


def record(thread, number):
    return b"%d %d " % (thread, number) + bytes(200)


def test_packed_records_take_a_fraction_of_their_size():
    packer = Packer()
    tracemalloc.start()
    packs = [packer.add(record(0, number)) for number in range(5120)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5120 * 50
    assert [pack.take() for pack in packs] == [record(0, number) for number in range(5120)]


def test_records_can_be_taken_while_their_pack_fills():
    packer, packs, taken = Packer(), deque(), []
    for number in range(2000):
        packs.append(packer.add(record(0, number)))
        if number % 3 == 0:
            taken.append(packs.popleft().take())
    taken += (pack.take() for pack in packs)
    assert taken == [record(0, number) for number in range(2000)]


def test_each_threads_burst_leaves_a_lane_once_and_in_order():
    left = []

    def encode(records):
        left.extend(each for each in records if isinstance(each, bytes))
        return [each if isinstance(each, bytes) else record(*each) for each in records]

    def burst(thread):
        for number in range(10_000):
            lane.put((thread, number) if number % 2 else record(thread, number))

    batching = Batching(capacity=40_000, size=1000, delay=5)
    lane = Buffer("spans", batching, [encode], Envelope({}), Taker(), lambda: None, unencoded=0)
    threads = [threading.Thread(target=burst, args=(thread,)) for thread in range(4)]
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            lane.work(lambda: time.sleep(0), flushing=True)
    finally:
        sys.setswitchinterval(usual)
    lane.work(lambda: None, flushing=True)
    for thread in range(4):
        own = [each for each in left if each.startswith(b"%d " % thread)]
        assert own == [record(thread, number) for number in range(10_000)]
