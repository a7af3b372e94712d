"""The socket under a transport: TCP or Unix, through a proxy, with TLS.

Only Python's own sockets are used, and no native thread or lock. So a fork at any moment is safe
and need not wait, and under gevent a request yields like any other.
"""

import base64
import contextlib
import errno
import ipaddress
import os
import select
import socket
import time
import weakref
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from tensortap._base.forks import reset_in_child
from tensortap._base.isolation import Descriptor
from tensortap._delivery.destination import Destination, is_loopback

_LONGEST_IDLE = 60.0  # seconds, after which a firewall may have forgotten it without a word
_PIECE = 1 << 18
_LONGEST_PROXY_ANSWER = 16384

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """One connection to a receiver. Any thread may `interrupt` it; one does everything else.

    Each method raises OSError, and TimeoutError once `deadline` has passed.
    """

    def __init__(self, destination: Destination) -> None:
        self.deadline = 0.0
        self._destination = destination
        self._held: tuple[socket.socket, Descriptor] | None = None
        self._is_interrupted = False
        self._last_heard = 0.0
        _connections.add(self)

    @property
    def is_reusable(self) -> bool:
        is_fresh = time.monotonic() - self._last_heard < _LONGEST_IDLE
        held = self._held
        return is_fresh and not self._is_interrupted and held is not None and held[1].is_ours

    @property
    def has_input(self) -> bool:
        """Whether the peer has sent something, or hung up."""
        waiting = select.poll()
        waiting.register(self._socket(), select.POLLIN)
        return bool(waiting.poll(0))

    def open(self, protocol: str) -> None:
        """`protocol` is for ALPN. Certificates are read each time, so they can be replaced."""
        to = self._destination
        if to.socket is not None:
            self._connect(socket.AF_UNIX, to.socket)
        elif proxy := _proxy_for(to):
            self._connect_tcp(proxy.hostname or "", proxy.port or 80)
            self._tunnel(proxy)
        else:
            self._connect_tcp(to.host, to.port)
        if to.tls is not None:
            context = to.tls.context()
            context.set_alpn_protocols([protocol])
            secured = context.wrap_socket(
                self._socket(), server_hostname=to.host, do_handshake_on_connect=False
            )
            self._held = secured, Descriptor(secured.fileno())
            secured.do_handshake()

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._socket().send(rest) :]

    def receive(self, most: int = _PIECE) -> bytes:
        """Return b"" once the peer has hung up."""
        data = self._socket().recv(most)
        self._last_heard = time.monotonic()
        return data

    def interrupt(self) -> None:
        """Make the call in progress fail, and any later one."""
        self._is_interrupted = True
        if (held := self._held) and held[1].is_ours:
            # On a copy, since to shut a TLS socket down also takes its encryption away.
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(held[1].number)) as copy:
                copy.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """This sends nothing, so a forked child may close its parent's."""
        held, self._held = self._held, None
        if held and held[1].is_ours:
            held[0].close()
        elif held:
            held[0].detach()

    __del__ = close  # or else the socket would close its number, whoever has it now

    def _socket(self) -> socket.socket:
        held = self._held
        if self._is_interrupted or held is None or not held[1].is_ours:
            raise OSError(errno.ENOTCONN, "disconnected")
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        held[0].settimeout(left)
        return held[0]

    def _connect(self, family: int, address: Any, share: float = 1) -> None:
        self.close()
        plain = socket.socket(family)
        self._held = plain, Descriptor(plain.fileno())
        self._socket().settimeout(max(share * (self.deadline - time.monotonic()), 0.001))
        plain.connect(address)

    def _connect_tcp(self, host: str, port: int) -> None:
        *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, _, _, _, address in others:
            with contextlib.suppress(OSError):  # A silent address leaves time for the next.
                self._connect(family, address, share=0.5)
                break
        else:
            self._connect(last[0], last[4])
        self._socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _tunnel(self, proxy: SplitResult) -> None:
        address = self._destination.address
        lines = [f"CONNECT {address} HTTP/1.1", f"Host: {address}"]
        if proxy.username is not None:
            user = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
            lines.append(f"Proxy-Authorization: Basic {base64.b64encode(user.encode()).decode()}")
        self.send("\r\n".join([*lines, "", ""]).encode())
        answer = b""
        while not answer.endswith(b"\r\n\r\n") and len(answer) < _LONGEST_PROXY_ANSWER:
            if not (byte := self.receive(1)):  # What follows the answer is the receiver's.
                break
            answer += byte
        status = answer.partition(b"\r\n")[0].partition(b" ")[2].decode("latin-1")
        if not status.startswith("2"):
            raise ConnectionRefusedError(f"the proxy answered {status!r}")


def _proxy_for(to: Destination) -> SplitResult | None:
    """Return the HTTP proxy that gRPC's own libraries would use."""
    if to.protocol != "grpc" or is_loopback(to.host):
        return None
    given = _first("grpc_proxy", "https_proxy", "http_proxy")
    exempt = _first("no_grpc_proxy", "no_proxy").lower().split(",")
    if any(_covers(entry.strip(), to.host) for entry in exempt):
        return None
    with contextlib.suppress(ValueError):
        proxy = urlsplit(given)
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    return None


def _first(*variables: str) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _covers(entry: str, host: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return entry == "*" or (bool(entry) and f".{host}".endswith(f".{entry.lstrip('.')}"))


def _close_in_child() -> None:
    for connection in list(_connections):
        connection.close()


reset_in_child(_close_in_child)
