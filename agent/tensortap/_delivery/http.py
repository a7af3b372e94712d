"""OTLP/HTTP with protobuf bodies."""

import contextlib
import gzip
import http.client
import socket
import ssl
import time
from email.utils import parsedate_to_datetime

from tensortap._delivery.destination import Destination
from tensortap._delivery.transport import Outcome, Refused, TryAgain, read_response
from tensortap_proto import __version__

_RETRYABLE = {429, 502, 503, 504}
_UNKNOWN_PATH = {404, 405, 501}
_UNAUTHORIZED = {401, 403}
_MAX_RESPONSE = 1 << 22


class HttpTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._connection: http.client.HTTPConnection | None = None
        self._headers = {"content-type": "application/x-protobuf"}
        if destination.gzip:
            self._headers["content-encoding"] = "gzip"

    def send(self, payload: bytes) -> Outcome:
        if self._destination.gzip:
            payload = gzip.compress(payload, compresslevel=1, mtime=0)
        headers = {
            "user-agent": f"tensortap/{__version__}",
            **dict(self._destination.current_headers()),
            **self._headers,
        }
        try:
            connection = self._connection = self._connection or self._connect()
        except OSError as error:  # A certificate is being replaced.
            return TryAgain(f"{type(error).__name__}: {error}")
        try:
            connection.request("POST", self._destination.path, payload, headers)
            with connection.getresponse() as response:
                body = response.read(_MAX_RESPONSE)
                if not response.isclosed():
                    connection.close()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            self._connection = None  # The next attempt reads the certificates again.
            return TryAgain(f"{type(error).__name__}: {error}")
        finally:
            if self._connection is not connection:
                connection.close()

        if 200 <= response.status < 300:
            return read_response(body)
        reason = f"HTTP {response.status} {response.reason}"
        if response.status in _RETRYABLE:
            return TryAgain(reason, _retry_after(response.getheader("Retry-After", "")))
        return Refused(
            reason,
            unknown_method=response.status in _UNKNOWN_PATH,
            unauthorized=response.status in _UNAUTHORIZED,
            too_large=response.status == http.HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and (connected := connection.sock) is not None:
            with contextlib.suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)  # close() would not wake a blocked read.
            connected.close()

    def _connect(self) -> http.client.HTTPConnection:
        to = self._destination
        if to.socket is not None:
            return _UnixConnection(to.socket, to.tls.context() if to.tls else None, to.timeout)
        if to.tls is None:
            return http.client.HTTPConnection(to.host, to.port, timeout=to.timeout)
        return http.client.HTTPSConnection(
            to.host, to.port, timeout=to.timeout, context=to.tls.context()
        )


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, context: ssl.SSLContext | None, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path, self._tls = path, context

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)
        if self._tls is not None:
            self.sock = self._tls.wrap_socket(self.sock, server_hostname=self.host)


def _retry_after(header: str) -> float:
    if header.strip().isdecimal():
        return float(header)
    try:
        return parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
