"""What waits in memory for a receiver."""

import random
import sys
import threading
import time

import tensortap as tap
from tensortap._base.records import LogRecord, Severity
from tensortap._delivery.buffer import Batching, Buffer
from tensortap._delivery.destination import Destination
from tensortap._delivery.encode import Envelope, Limits, LogEncoder
from tensortap._delivery.queue import SendQueue
from tensortap._delivery.sender import Sender
from tensortap._delivery.transport import MemoryTransport
from tensortap_proto.otlp import MAX_REQUEST_BYTES
from tensortap_proto.wire import Batch

CAPACITY = 100_000


def new_queue(capacity=CAPACITY):
    return SendQueue("spans", Destination("traces", "grpc", "memory", 0), capacity=capacity)


def sent(queue):
    receiver = MemoryTransport()
    sender = Sender(queue, receiver)
    sender.start()
    deadline = time.monotonic() + 20
    assert queue.wait(sender.hurry(deadline), deadline)
    sender.stop(deadline)
    return receiver.payloads


def delivered(payloads):
    queue = new_queue()
    for payload in payloads:
        queue.put(Batch(payload, 1))
    return sent(queue)


def new_buffer(encode, queue, *, unencoded, wake=lambda: None):
    batching = Batching(capacity=40_000, size=1000, delay=5)
    return Buffer("logs", batching, [encode], Envelope({}), queue, wake, unencoded=unencoded)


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


def test_long_records_wait_within_a_bound_in_bytes_and_the_rest_are_counted():
    queue = new_queue(capacity=1 << 30)
    encode = LogEncoder(Limits(count=128, length=65536)).encode
    buffer = new_buffer(encode, queue, unencoded=4096)
    buffer.work(lambda: None, flushing=False)
    for number in range(1000):
        buffer.put(LogRecord(number + 1, Severity.INFO, "x" * 60_000, {}))
    buffer.work(lambda: None, flushing=True)
    sizes = [len(payload) for payload in sent(queue)]
    assert 30 << 20 < sum(sizes) < 33 << 20
    assert max(sizes) <= MAX_REQUEST_BYTES
    assert tap.counters() == {"logs.queue_full": 1000 - sum(sizes) // 60_000}
    buffer.put(LogRecord(1, Severity.INFO, "there is room again", {}))
    assert buffer.lost == tap.counters()["logs.queue_full"] == 1000 - sum(sizes) // 60_000


def test_a_few_long_records_are_encoded_before_they_are_due():
    encoded, wakes = [], []

    def encode(records):
        encoded.extend(records)
        return [b"."] * len(records)

    buffer = new_buffer(encode, new_queue(), unencoded=4096, wake=lambda: wakes.append(True))
    buffer.put(LogRecord(1, Severity.INFO, "short", {}))
    buffer.work(lambda: None, flushing=False)
    assert (len(wakes), encoded) == (1, [])
    for _ in range(20):
        buffer.put(LogRecord(1, Severity.INFO, "x" * 60_000, {}))
    buffer.work(lambda: None, flushing=False)
    assert (len(wakes), len(encoded)) == (2, 21)


def test_each_threads_burst_leaves_a_buffer_once_and_in_order():
    left = []

    def encode(records):
        left.extend(each for each in records if isinstance(each, bytes))
        return [each if isinstance(each, bytes) else each.message.encode() for each in records]

    def burst(thread):
        for number in range(5000):
            text = f"{thread} {number}"
            buffer.put(LogRecord(1, Severity.INFO, text, {}) if number % 2 else text.encode())

    buffer = new_buffer(encode, new_queue(capacity=1 << 30), unencoded=0)
    threads = [threading.Thread(target=burst, args=(thread,)) for thread in range(4)]
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            buffer.work(lambda: time.sleep(0), flushing=True)
    finally:
        sys.setswitchinterval(usual)
    buffer.work(lambda: None, flushing=True)
    for thread in range(4):
        own = [each for each in left if each.startswith(b"%d " % thread)]
        assert own == [b"%d %d" % (thread, number) for number in range(5000)]
