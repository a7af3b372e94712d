"""What gRPC and HTTP share: admit a request, read it, hand it on, and count the outcome."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from google.protobuf.message import Message
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tensortap_collector.batch import Signal
from tensortap_collector.receive.quotas import Rate, Room
from tensortap_collector.receive.refusal import Overloaded, RateLimited, Refusal, Unavailable

# Decoded and analyzed, a batch takes 5 to 30 times its size.
_DECODED_AT_ONCE = 4 << 20


class Keeper(Protocol):
    """Where received batches go."""

    async def keep(self, signal: Signal, payload: bytes) -> Message:
        """Make a serialised OTLP request safe and return the response, or raise `Refusal`."""

    async def check(self) -> None:
        """Raise `Unavailable` if `keep` would."""


class Receiver:
    """Bounds memory by reading at most `max_concurrent` bodies at once, and keeping fewer if large.

    Other requests wait, unread, for `wait_seconds`; then they are told to come back.
    """

    def __init__(
        self,
        keeper: Keeper,
        registry: CollectorRegistry,
        *,
        max_request_bytes: int,
        max_concurrent: int,
        max_per_second: float | None = None,
        max_waiting: int = 512,
        wait_seconds: float = 3,
        read_seconds: float = 15,
    ) -> None:
        self.max_request_bytes = max_request_bytes
        self._keeper = keeper
        self._slots = asyncio.Semaphore(max_concurrent)
        self._rate = Rate(max_per_second) if max_per_second else None
        self._room = Room(_DECODED_AT_ONCE)
        self._max_in_progress = max_concurrent + max_waiting
        self._in_progress = 0
        self._wait_seconds = wait_seconds
        self._read_seconds = read_seconds

        self._requests = Counter(
            "tensortap_receive_requests",
            "OTLP requests, by whether they were accepted or why not.",
            ["signal", "transport", "outcome"],
            registry=registry,
        )
        self._bytes = Counter(
            "tensortap_receive_bytes",
            "Size of accepted requests, as uncompressed protobuf.",
            ["signal"],
            registry=registry,
        )
        self._seconds = Histogram(
            "tensortap_receive_duration_seconds",
            "Time from a request's arrival to its acknowledgement.",
            buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10),
            registry=registry,
        )
        Gauge(
            "tensortap_receive_requests_in_progress",
            "Requests that are being handled or are waiting their turn.",
            registry=registry,
        ).set_function(lambda: self._in_progress)

    async def receive(
        self,
        signal: Signal,
        transport: str,
        read: Callable[[], Awaitable[bytes]],
        decode: Callable[[bytes], Awaitable[bytes]] | None = None,
    ) -> Message:
        """Return the OTLP response to the request that `read` yields, or raise `Refusal`.

        `decode` turns a body that is not plain protobuf into that.
        """
        started = time.monotonic()
        self._in_progress += 1
        try:
            await self._take_slot()
            try:
                payload = await self._read_in_time(read)
                if decode:
                    payload = await decode(payload)
                async with self._room.holding(len(payload)):
                    response = await self._keeper.keep(signal, payload)
            finally:
                self._slots.release()
        except Refusal as refusal:
            self._requests.labels(signal.value, transport, refusal.reason).inc()
            raise
        finally:
            self._in_progress -= 1
        self._requests.labels(signal.value, transport, "accepted").inc()
        self._bytes.labels(signal.value).inc(len(payload))
        self._seconds.observe(time.monotonic() - started)
        return response

    async def _take_slot(self) -> None:
        if self._rate and not self._rate.admit():
            raise RateLimited(f"the limit is {self._rate.per_second:g} requests a second")
        if self._in_progress > self._max_in_progress:
            raise Overloaded("too many requests are waiting")
        try:
            async with asyncio.timeout(self._wait_seconds if self._slots.locked() else None):
                await self._slots.acquire()
        except TimeoutError:
            raise Overloaded("too many requests are in progress") from None

    async def _read_in_time(self, read: Callable[[], Awaitable[bytes]]) -> bytes:
        # A sender that froze half-way must not keep its slot.
        try:
            async with asyncio.timeout(self._read_seconds):
                return await read()
        except TimeoutError:
            raise Unavailable(f"the body did not arrive in {self._read_seconds:g} s") from None
