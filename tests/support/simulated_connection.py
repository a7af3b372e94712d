"""Just enough gRPC over HTTP/2 to load a collector: small unary calls, one at a time.

A call through grpcio costs nearly what the collector spends on it, and both share the cores.
"""

import asyncio
import struct

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_FRAME = struct.Struct(">IBI")  # the length and the type in one, the flags, and the stream
_MESSAGE = struct.Struct(">BI")  # whether it is compressed, and its length
_LARGEST_FRAME = 16384
_FIRST_WINDOW = 65535  # Within it, a call need not heed flow control.


class Connection(asyncio.Protocol):
    def __init__(self, address, path):
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": address}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        self._headers = b"".join(
            b"\0%c%b%c%b" % (len(name), name.encode(), len(text), text.encode())
            for name, text in fields.items()
        )
        self._stream, self._unread, self._reply, self._answer = -1, b"", b"", None
        self.usable = True

    @classmethod
    async def open(cls, address, path):
        host, port = address.rsplit(":", 1)
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: cls(address, path), host, int(port)))[1]

    async def call(self, payload):
        """The reply, or None if it was refused. Statuses are not decoded: only OK has a reply."""
        message = _MESSAGE.pack(0, len(payload)) + payload
        assert len(message) <= _FIRST_WINDOW
        *parts, last = (
            message[at : at + _LARGEST_FRAME] for at in range(0, len(message), _LARGEST_FRAME)
        )
        self._stream += 2
        self._reply, self._answer = b"", asyncio.get_running_loop().create_future()
        self._transport.write(
            _frame(_HEADERS, _END_HEADERS, self._stream, self._headers)
            + b"".join(_frame(_DATA, 0, self._stream, part) for part in parts)
            + _frame(_DATA, _END_STREAM, self._stream, last)
        )
        if not await self._answer:
            raise ConnectionResetError("the call was cut off")
        return self._reply[_MESSAGE.size :] if self._reply else None

    def close(self):
        self.usable = False
        self._transport.close()

    def connection_made(self, transport):
        self._transport = transport
        room = _frame(_WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4))
        transport.write(_PREFACE + _frame(_SETTINGS, 0, 0, b"") + room)

    def connection_lost(self, _error):
        self.usable = False
        self._settle(answered=False)

    def data_received(self, data):
        self._unread += data
        while len(self._unread) >= _FRAME.size:
            head, flags, stream = _FRAME.unpack_from(self._unread)
            if len(self._unread) < (end := _FRAME.size + (head >> 8)):
                return
            body, self._unread = self._unread[_FRAME.size : end], self._unread[end:]
            self._take(head & 0xFF, flags, stream, body)

    def _take(self, kind, flags, stream, body):
        if kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._transport.write(_frame(kind, _ACK, 0, body if kind == _PING else b""))
        elif kind == _GOAWAY:  # A call in progress may still finish.
            self.usable = False
        elif stream == self._stream:
            if kind == _DATA:
                self._reply += body
            elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
                self._settle(answered=kind == _HEADERS)

    def _settle(self, *, answered):
        if self._answer and not self._answer.done():
            self._answer.set_result(answered)


def _frame(kind, flags, stream, body):
    return _FRAME.pack(len(body) << 8 | kind, flags, stream) + body
