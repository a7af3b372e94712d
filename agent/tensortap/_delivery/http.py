"""OTLP/HTTP with protobuf bodies."""

import contextlib
import http.client
import io
from typing import Any, ClassVar

from tensortap._delivery.connection import Connection
from tensortap._delivery.destination import Destination
from tensortap_proto import __version__, otlp
from tensortap_proto.otlp import Outcome


class _Stream(io.RawIOBase):
    """A connection, with as much of a socket's interface as http.client uses."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def sendall(self, data: bytes) -> None:
        self._connection.send(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self._connection))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._connection.receive(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class HttpSession:
    """Makes one request at a time on an open connection."""

    protocol: ClassVar[str] = "http/1.1"

    def __init__(self, connection: Connection, destination: Destination) -> None:
        self._connection, self._destination = connection, destination
        self._http = http.client.HTTPConnection(destination.host, destination.port)
        self._http.default_port = 443 if destination.tls else 80  # left out of the Host header
        self._http.auto_open = False
        self._http.sock = _Stream(connection)

    def is_reusable(self) -> bool:
        return self._http.sock is not None and not self._connection.has_input

    def export(self, payload: bytes) -> Outcome:
        to = self._destination
        headers = {
            "user-agent": f"tensortap/{__version__}",
            **dict(to.current_headers()),
            "content-type": "application/x-protobuf",
            **({"content-encoding": "gzip"} if to.gzip else {}),
        }
        try:
            # A server may refuse a request, and hang up, before it has read it all.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                self._http.request("POST", to.path, payload, headers)
            with self._http.getresponse() as response:
                body = response.read(otlp.MAX_RESPONSE_BYTES)
                if not response.isclosed():
                    self._http.close()
        except http.client.HTTPException as error:
            raise ConnectionError(f"no HTTP answer: {error!r}") from None
        return otlp.http_outcome(response.status, body, response.getheader("Retry-After", ""))
