"""OTLP/gRPC: unary calls over HTTP/2.

This does not use grpcio. Its native threads hang a fork that skips Python's hooks, as `subprocess`
does with `user`, and its calls block a whole gevent server.
"""

import base64
import contextlib
import struct
from typing import ClassVar
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from tensortap._delivery.connection import Connection
from tensortap._delivery.destination import Destination
from tensortap_proto import __version__, otlp
from tensortap_proto.otlp import Accepted, Cause, GrpcCode, Outcome, TryAgain

_PREFIX = struct.Struct(">?I")  # of a message: whether it is compressed, and its length
_LONGEST_TIMEOUT_MS = 99_999_999  # grpc-timeout has eight digits
_LARGEST_FRAME = 1 << 18  # Each is copied a few times.
_FRAME_HEADER, _GOAWAY = 9, 7  # its size; a frame's type


class _Call:
    """What has arrived of one call's answer."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.headers: dict[bytes, bytes] = {}  # and trailers
        self.body = bytearray()
        self.is_over = False

    def outcome(self) -> Outcome:
        status = self.headers.get(b"grpc-status", b"")
        if not (status.isdigit() and len(status) < 10):  # A proxy answered, or no gRPC server.
            http = self._text(b":status")
            if http.isdecimal() and len(http) == 3 and not http.startswith("2"):
                return otlp.http_outcome(int(http), bytes(self.body), self._text(b"retry-after"))
            return TryAgain("the answer has no gRPC status", Cause.UNANSWERED)
        if int(status) != GrpcCode.OK:
            details = b""
            with contextlib.suppress(ValueError):
                details = base64.b64decode(self._text(b"grpc-status-details-bin") + "==")
            return otlp.grpc_failure(int(status), unquote(self._text(b"grpc-message")), details)
        if self.body[:1] == b"\1":  # compressed, though that was not offered
            return Accepted()
        return otlp.accepted(bytes(self.body[_PREFIX.size :]))

    def _text(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode(errors="replace")


class GrpcSession:
    """Makes one call at a time on an open connection."""

    protocol: ClassVar[str] = "h2"

    def __init__(self, connection: Connection, destination: Destination) -> None:
        self._connection, self._destination = connection, destination
        self._h2 = H2Connection(H2Configuration(validate_inbound_headers=False))
        self._call = _Call(0)
        self._unread = b""
        self._is_greeted = self._is_closing = False
        self._h2.initiate_connection()
        while not self._is_greeted:  # The server's settings allow larger frames.
            self._exchange()

    def is_reusable(self) -> bool:
        while not self._is_closing and self._connection.has_input:
            self._exchange()
            self._connection.send(self._h2.data_to_send())
        return not self._is_closing

    def export(self, payload: bytes) -> Outcome:
        h2, to = self._h2, self._destination
        rest = memoryview(_PREFIX.pack(to.gzip, len(payload)) + payload)
        try:
            call = self._call = _Call(h2.get_next_available_stream_id())
            h2.send_headers(call.stream, self._headers())
            while not call.is_over:
                if rest and (window := h2.local_flow_control_window(call.stream)) > 0:
                    size = min(window, h2.max_outbound_frame_size, _LARGEST_FRAME)
                    h2.send_data(call.stream, bytes(rest[:size]), end_stream=size >= len(rest))
                    rest = rest[size:]
                    self._connection.send(h2.data_to_send())
                else:
                    self._exchange()
        except H2Error as error:
            raise ConnectionError(f"HTTP/2 failed: {error!r}") from None
        self._is_closing |= bool(rest)  # It answered early, and the stream is left half sent.
        with contextlib.suppress(OSError):  # The answer stands, whatever becomes of the connection.
            self._connection.send(h2.data_to_send())
        return call.outcome()

    def _headers(self) -> list[tuple[str, str]]:
        to = self._destination
        own = {
            ":method": "POST",
            ":scheme": "https" if to.tls else "http",
            ":path": otlp.GRPC_METHODS[to.signal],
            ":authority": to.host if to.socket else to.address,
            "te": "trailers",
            "content-type": "application/grpc",
            "user-agent": f"tensortap/{__version__}",
            "grpc-timeout": f"{min(max(round(to.timeout * 1000), 1), _LONGEST_TIMEOUT_MS)}m",
            "grpc-accept-encoding": "identity",
            **({"grpc-encoding": "gzip"} if to.gzip else {}),
        }
        given = dict(to.current_headers())
        own[":authority"] = given.pop("host", own[":authority"])
        return [*own.items(), *(pair for pair in given.items() if pair[0] not in own)]

    def _exchange(self) -> None:
        """Send what HTTP/2 has to say, and handle the next bytes from the server."""
        self._connection.send(self._h2.data_to_send())
        if not (data := self._connection.receive()):
            raise ConnectionResetError("the receiver closed the connection")
        try:
            for event in self._h2.receive_data(self._without_goaway(data)):
                self._handle(event)
        except H2Error as error:
            raise ConnectionError(f"the answer is not gRPC: {error!r}") from None

    def _handle(self, event: events.Event) -> None:
        call = self._call
        if isinstance(event, events.RemoteSettingsChanged):
            self._is_greeted = True
        elif getattr(event, "stream_id", None) != call.stream:
            return
        elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
            call.headers.update(event.headers)
        elif isinstance(event, events.DataReceived):
            call.body += event.data
            if len(call.body) > otlp.MAX_RESPONSE_BYTES:
                raise ConnectionError("the answer is too long")
            self._h2.acknowledge_received_data(event.flow_controlled_length, call.stream)
        elif isinstance(event, events.StreamEnded | events.StreamReset):
            call.is_over = True

    def _without_goaway(self, data: bytes) -> bytes:
        """Return the whole frames so far, but for GOAWAY.

        A server that retires a connection still answers the call in progress, whereas h2 takes
        nothing after that frame.
        """
        self._unread += data
        frames = []
        while len(self._unread) >= _FRAME_HEADER:
            size = _FRAME_HEADER + int.from_bytes(self._unread[:3])
            if size > _FRAME_HEADER + self._h2.max_inbound_frame_size:
                raise ConnectionError("the answer is not gRPC")
            if size > len(self._unread):
                break
            frame, self._unread = self._unread[:size], self._unread[size:]
            if frame[3] != _GOAWAY:
                frames.append(frame)
                continue
            self._is_closing = True
            last_stream = int.from_bytes(frame[_FRAME_HEADER : _FRAME_HEADER + 4])
            self._call.is_over |= last_stream < self._call.stream
        return b"".join(frames)
