"""A transport that keeps what it is given, for `tensortap.testing`."""

from tensortap.delivery.transport import Accepted, Outcome


class MemoryTransport:
    def __init__(self) -> None:
        self.payloads: list[bytes] = []

    def send(self, payload: bytes) -> Outcome:
        self.payloads.append(payload)
        return Accepted()

    def disconnect(self) -> None:
        pass
