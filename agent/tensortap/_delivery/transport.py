"""Transports, which make one attempt to export one payload, and the client that drives one."""

import contextlib
import os
import threading
import time
import weakref
import zlib
from typing import ClassVar, Protocol

from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard
from tensortap._delivery.connection import Connection
from tensortap._delivery.destination import Destination
from tensortap_proto.otlp import Accepted, Cause, Delivery, Objection, Outcome, Refused, TryAgain

_GZIP = 31  # zlib's window bits for that format
_TENDING_INTERVAL = 1.0


class Transport(Protocol):
    """Exports one signal's payloads to one receiver, one attempt for each call."""

    def send(self, payload: bytes) -> Outcome:
        """Connect if need be, and export. One thread at a time calls this."""

    def disconnect(self) -> None:
        """End the connection and any `send` in progress, from any thread."""


class MemoryTransport:
    """Accepts and keeps every payload."""

    def __init__(self) -> None:
        self.payloads: list[bytes] = []

    def send(self, payload: bytes) -> Outcome:
        self.payloads.append(payload)
        return Accepted()

    def disconnect(self) -> None:
        pass


class _Session(Protocol):
    """gRPC or HTTP on one connection. Each method raises OSError."""

    protocol: ClassVar[str]

    def __init__(self, connection: Connection, destination: Destination) -> None: ...

    def is_reusable(self) -> bool: ...

    def export(self, payload: bytes) -> Outcome: ...


class NetworkTransport:
    """Sends over gRPC or HTTP, and keeps its connection for as long as that works."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._session_type = _session_type(destination)
        self._connection: Connection | None = None
        self._session: _Session | None = None
        self._in_use = threading.Lock()
        self._is_closed = False
        self._pid = os.getpid()

    def send(self, payload: bytes) -> Outcome:
        if self._destination.gzip:
            payload = zlib.compress(payload, 1, _GZIP)
        cause = Cause.UNREACHABLE
        outcome: Outcome | None = None
        with self._in_use:
            try:
                deadline = time.monotonic() + self._destination.timeout
                session = self._reusable(deadline) or self._connect(deadline)
                cause = Cause.UNANSWERED
                outcome = session.export(payload)
            except OSError as error:
                outcome = TryAgain(f"{type(error).__name__}: {error}", cause)
            finally:
                # Behind a load balancer, a new connection may find a receiver that works.
                is_failing = isinstance(outcome, TryAgain) and outcome.cause is not Cause.THROTTLED
                if outcome is None or is_failing or self._is_closed:
                    self._drop()
                elif self._destination.protocol == "grpc":
                    _idle.add(self)
        return outcome

    def disconnect(self) -> None:
        if self._in_use.acquire(blocking=False):
            try:
                self._drop()
            finally:
                self._in_use.release()
        elif connection := self._connection:
            connection.interrupt()  # The thread that uses it will close it.

    def close(self) -> None:
        """Disconnect, and fail every later `send`. For any thread."""
        self._is_closed = True
        self.disconnect()

    def tend(self) -> None:
        """Between requests, answer the server, and close a connection that is of no more use."""
        if self._in_use.acquire(blocking=False):
            try:
                self._reusable(time.monotonic() + _TENDING_INTERVAL)
            finally:
                self._in_use.release()

    def _reusable(self, deadline: float) -> _Session | None:
        if (connection := self._connection) and self._session and not self._is_closed:
            connection.deadline = deadline
            with contextlib.suppress(OSError):
                if connection.is_reusable and self._session.is_reusable():
                    return self._session
        self._drop()
        return None

    def _connect(self, deadline: float) -> _Session:
        connection = self._connection = Connection(self._destination)
        # Under gevent, a parent's threads live on in its child.
        if self._is_closed or self._pid != os.getpid():
            raise ConnectionAbortedError("stopped")
        connection.deadline = deadline
        connection.open(self._session_type.protocol)
        self._session = self._session_type(connection, self._destination)
        return self._session

    def _drop(self) -> None:
        connection, self._connection, self._session = self._connection, None, None
        if connection:
            connection.close()
            _idle.discard(self)


class _IdleConnections:
    """Tends open gRPC connections, from a thread that runs only while there are any.

    A server that is stopping waits until each client has answered its ping.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._transports: weakref.WeakSet[NetworkTransport] = weakref.WeakSet()
        self._changed = threading.Condition()
        self._is_running = False

    def add(self, transport: NetworkTransport) -> None:
        with self._changed:
            self._transports.add(transport)
            if not self._is_running:
                with contextlib.suppress(RuntimeError):  # Python starts no thread at exit.
                    threading.Thread(target=self._run, name="tensortap-idle", daemon=True).start()
                    self._is_running = True

    def discard(self, transport: NetworkTransport) -> None:
        with self._changed:
            self._transports.discard(transport)
            self._changed.notify()

    def _run(self) -> None:
        while transports := self._after_a_pause():
            while transports:
                with guard:
                    transports.pop().tend()

    def _after_a_pause(self) -> list[NetworkTransport]:
        with self._changed:
            self._changed.wait_for(lambda: not self._transports, _TENDING_INTERVAL)
            transports = list(self._transports)
            self._is_running = bool(transports)
            return transports


_idle = _IdleConnections()
reset_in_child(_idle.reset)


def _session_type(destination: Destination) -> type[_Session]:
    """A worker pays for the imports of only one."""
    if destination.protocol == "grpc":
        from tensortap._delivery.grpc import GrpcSession

        return GrpcSession
    from tensortap._delivery.http import HttpSession

    return HttpSession


class Client:
    """Sends batches to one receiver, from one thread. It never raises, and never pauses."""

    def __init__(self, destination: Destination, transport: Transport | None = None) -> None:
        self.destination = destination
        self._transport = transport or NetworkTransport(destination)

    def deliver(self, delivery: Delivery) -> TryAgain | None:
        """Send what is left of a batch, until an attempt fails. None means that it is settled."""
        while part := delivery.next_part():
            if again := delivery.record(self.send(part.payload)):
                return again
        return None

    def send(self, payload: bytes) -> Outcome:
        outcome: Outcome = Refused("an error in the agent")
        with guard:
            try:
                outcome = self._transport.send(payload)
            except MemoryError:  # The batch may be the one that reports why.
                outcome = TryAgain("the process is out of memory")
                self._transport.disconnect()
        if isinstance(outcome, Refused) and outcome.objection is Objection.CREDENTIALS:
            return TryAgain(outcome.reason)  # Someone will mend the token, and want the data.
        return outcome

    def disconnect(self) -> None:
        with guard:
            self._transport.disconnect()

    def close(self) -> None:
        """End the attempt in progress, and make no other. For any thread."""
        if isinstance(self._transport, NetworkTransport):
            self._transport.close()
