"""File descriptors that the program may close behind the agent's back."""

import contextlib
import os


class Descriptor:
    """A descriptor, and the identity of the file or socket that it was opened on.

    A daemon closes every descriptor, and the number then goes to one of the program's own files.
    So whatever stays open between calls is checked before it is written to or closed.
    """

    __slots__ = ("_opened", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self._opened: os.stat_result | None = os.fstat(number)

    @property
    def is_ours(self) -> bool:
        opened = self._opened
        try:
            return opened is not None and os.path.samestat(os.fstat(self.number), opened)
        except OSError as error:
            if error.errno is None:  # A signal handler's TimeoutError.
                raise
            return False

    def close(self) -> None:
        is_ours, self._opened = self.is_ours, None
        if is_ours:
            with contextlib.suppress(OSError):
                os.close(self.number)
