"""What waits in memory for a receiver."""

import random
import time

import tensortap as tap
from tensortap._delivery.batch import Batch
from tensortap._delivery.buffer import Batching, Buffer
from tensortap._delivery.destination import Destination
from tensortap._delivery.encode import Envelope
from tensortap._delivery.sender import Sender
from tensortap._delivery.transport import Accepted

CAPACITY = 100_000


class Receiver:
    def __init__(self):
        self.payloads = []

    def send(self, payload):
        self.payloads.append(payload)
        return Accepted()

    def disconnect(self):
        pass


def waiting_sender(payloads, receiver=None):
    destination = Destination("traces", "grpc", "memory", 0)
    sender = Sender("spans", destination, capacity=CAPACITY, transport=receiver or Receiver())
    for payload in payloads:
        sender.put(Batch(payload, 1))
    return sender


def delivered(payloads):
    receiver = Receiver()
    sender = waiting_sender(payloads, receiver)
    sender.start()
    deadline = time.monotonic() + 20
    assert sender.wait(sender.hurry(deadline), deadline)
    sender.stop(deadline)
    return receiver.payloads


def noise(size, batches):
    return [random.Random(seed).randbytes(size) for seed in range(batches)]


def test_a_backlog_holds_several_times_its_capacity_and_gives_back_the_same_bytes():
    payloads = [each * 20 for each in noise(1000, 50)]
    assert delivered(payloads) == payloads
    assert tap.counters() == {}


def test_what_does_not_compress_is_bounded_and_the_newest_are_counted_as_dropped():
    payloads = noise(CAPACITY // 10, 15)
    assert delivered(payloads) == payloads[:10]
    assert tap.counters() == {"spans.backlog_full": 5}


def test_a_batch_larger_than_the_capacity_gets_through_and_crowds_out_no_other():
    payloads = noise(2 * CAPACITY, 1) + noise(1000, 3)
    assert delivered(payloads) == payloads


def test_a_large_batch_may_wait_for_the_one_that_is_on_its_way():
    payloads = noise(1000, 1) + noise(2 * CAPACITY, 2)
    assert delivered(payloads) == payloads[:2]
    assert tap.counters() == {"spans.backlog_full": 1}


def test_a_queue_shortens_only_before_a_backlog_that_is_over_half_full():
    def taken(batches):
        sender = waiting_sender(noise(CAPACITY // 10, batches))
        batching = Batching(capacity=10_000, size=4096, delay=5)
        lane = Buffer("spans", batching, [list], Envelope({}), sender, lambda: None, unencoded=2048)
        lane.work(lambda: None, flushing=False)
        for _ in range(10_000):
            lane.put(b"")
        return 10_000 - lane.lost

    assert taken(0) == taken(5) == 10_000
    assert 10_000 > taken(8) > taken(10) > 2048
