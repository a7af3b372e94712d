"""What gRPC and HTTP share: admit or refuse a request, read it, hand it on, and count it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from typing import ClassVar, Protocol

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.receive.convoy import Convoy


class Refusal(Exception):
    """Nothing of the request was kept. The message goes to the sender."""

    reason: ClassVar[str]  # its label in /metrics
    grpc_code: ClassVar[grpc.StatusCode]
    http_status: ClassVar[int]
    retry_seconds: ClassVar[int | None] = None

    def to_status(self) -> status_pb2.Status:
        # The message may quote the request, and gRPC clients refuse trailers over 8 KiB.
        message = str(self)[:500].encode("ascii", "backslashreplace")[:1000].decode()
        status = status_pb2.Status(code=self.grpc_code.value[0], message=message)
        if self.retry_seconds is not None:
            retry = error_details_pb2.RetryInfo()
            retry.retry_delay.FromSeconds(self.retry_seconds)
            status.details.add().Pack(retry)
        return status


class Malformed(Refusal):
    reason = "malformed"
    grpc_code = grpc.StatusCode.INVALID_ARGUMENT
    http_status = 400


class Unsupported(Refusal):
    """A content type or encoding that OTLP does not have."""

    reason = "unsupported"
    grpc_code = grpc.StatusCode.INVALID_ARGUMENT
    http_status = 415


class Unimplemented(Refusal):
    reason = "unimplemented"
    grpc_code = grpc.StatusCode.UNIMPLEMENTED
    http_status = 501


class TooLarge(Refusal):
    reason = "too_large"
    grpc_code = grpc.StatusCode.RESOURCE_EXHAUSTED
    http_status = 413


class Unavailable(Refusal):
    """The request cannot be kept just now, and the sender should try again."""

    reason = "unavailable"
    grpc_code = grpc.StatusCode.UNAVAILABLE
    http_status = 503
    retry_seconds = 1


class Overloaded(Unavailable):
    reason = "overloaded"


class RateLimited(Unavailable):
    """Not RESOURCE_EXHAUSTED, which some senders take as final."""

    reason = "rate_limited"
    http_status = 429


class Full(Unavailable):
    reason = "full"
    retry_seconds = 2


class TokenBucket:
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


class ByteSemaphore:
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


# Decoded and analyzed, a batch takes 5 to 30 times its size.
_DECODED_AT_ONCE = 4 << 20
_SMALL = 32 << 10  # bytes of a request whose call costs more than its records


class Keeper(Protocol):
    """Where received batches go."""

    async def keep(self, signal: Signal, payload: bytes) -> Message:
        """Make a serialised OTLP request safe and return the response, or raise `Refusal`."""

    async def check(self) -> None:
        """Raise `Unavailable` if `keep` would."""


class Receiver:
    """Admits and reads OTLP requests, and passes them to a `Keeper`.

    To bound memory, it reads at most `max_concurrent` bodies at once, and keeps fewer if large.
    Other requests wait, unread, for `wait_seconds`; then they are told to come back.
    With `in_convoys`, concurrent small requests go to the keeper together.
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
        in_convoys: bool = False,
    ) -> None:
        self.max_request_bytes = max_request_bytes
        self._keeper = keeper
        self._slots = asyncio.Semaphore(max_concurrent)
        self._rate = TokenBucket(max_per_second) if max_per_second else None
        self._room = ByteSemaphore(_DECODED_AT_ONCE)
        self._max_in_progress = max_concurrent + max_waiting
        self._in_progress = 0
        self._wait_seconds = wait_seconds
        self._read_seconds = read_seconds
        convoy = Convoy(is_crowded=lambda: self._in_progress > max_concurrent)
        self._convoy = convoy if in_convoys else None

        requests = Counter(
            "tensortap_receive_requests",
            "OTLP requests: accepted, malformed, unsupported, too_large, overloaded, rate_limited,"
            " full or unavailable.",
            ["signal", "transport", "outcome"],
            registry=registry,
        )
        sizes = Counter(
            "tensortap_receive_bytes",
            "Size of accepted requests, as uncompressed protobuf.",
            ["signal"],
            registry=registry,
        )
        self._requests, self._bytes = cache(requests.labels), cache(sizes.labels)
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
                    response = await self._keep(signal, payload)
            finally:
                self._slots.release()
        except Refusal as refusal:
            self._requests(signal, transport, refusal.reason).inc()
            raise
        finally:
            self._in_progress -= 1
        self._requests(signal, transport, "accepted").inc()
        self._bytes(signal).inc(len(payload))
        self._seconds.observe(time.monotonic() - started)
        return response

    async def _keep(self, signal: Signal, payload: bytes) -> Message:
        if self._convoy is None or len(payload) > _SMALL:
            return await self._keeper.keep(signal, payload)
        async with self._convoy:
            return await self._keeper.keep(signal, payload)

    async def _take_slot(self) -> None:
        if self._rate and not self._rate.admit():
            raise RateLimited(f"the limit is {self._rate.per_second:g} requests a second")
        if self._in_progress > self._max_in_progress:
            raise Overloaded("too many requests are waiting")
        if not self._slots.locked():
            await self._slots.acquire()
            return
        try:
            async with asyncio.timeout(self._wait_seconds):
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
