"""A relay's way to take a heartbeat: pass it on at once, and return the collector's reply."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.message import DecodeError

from tensortap.delivery.destination import Destination
from tensortap.delivery.transport import Accepted, Outcome, Transport, TryAgain, transport_to
from tensortap_collector.receive.refusal import Malformed, Refusal, Unavailable, Unimplemented
from tensortap_proto.fleet_pb2 import Heartbeat, HeartbeatReply

_CONNECTIONS = 8
_TIMEOUT = 4.0  # under the agent's, so that it hears why


class Heartbeats:
    """A heartbeat says that its worker is alive now, so none is kept for later.

    A goodbye is, by `keep`: its worker will not say it again, and would seem to have vanished.
    """

    def __init__(
        self, upstream: Destination, *, name: str, keep: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._name = name
        self._keep = keep
        upstream = dataclasses.replace(upstream, timeout=_TIMEOUT)
        self._transports = [transport_to(upstream) for _ in range(_CONNECTIONS)]
        self._idle = list(self._transports)  # a stack, so that few of them ever connect
        self._threads = ThreadPoolExecutor(_CONNECTIONS, thread_name_prefix="relay-heartbeat")

    async def beat(self, heartbeat: Heartbeat) -> HeartbeatReply:
        heartbeat.relay = heartbeat.relay or self._name  # the nearest of a chain
        payload = heartbeat.SerializeToString()
        if heartbeat.goodbye:
            with contextlib.suppress(Refusal):
                await self._keep(payload)
                return HeartbeatReply()
        loop = asyncio.get_running_loop()
        return _reply(await loop.run_in_executor(self._threads, self._send, payload))

    def missed(self) -> None:
        """Its sender tries again, and the collector judges a relay's workers together."""

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for transport in self._transports:
            transport.disconnect()

    def _send(self, payload: bytes) -> Outcome:
        transport: Transport = self._idle.pop()
        try:
            return transport.send(payload)
        finally:
            self._idle.append(transport)


def _reply(outcome: Outcome) -> HeartbeatReply:
    if isinstance(outcome, TryAgain):
        raise Unavailable(f"the relay's upstream is away: {outcome.reason}")
    if isinstance(outcome, Accepted):
        with contextlib.suppress(DecodeError):  # Some servers answer any path with a page.
            return HeartbeatReply.FromString(outcome.body)
    elif not outcome.unknown_method:
        raise Malformed(f"the relay's upstream answered {outcome.reason}")
    raise Unimplemented("the relay's upstream takes no heartbeats")
