"""What each parameter's checksum should be, and the list that replicas are compared by."""

import hashlib
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensortap.tensors.weights.scan import Checksum


class Listing(NamedTuple):
    layout: int
    digest: int
    parameters: tuple[tuple[str, int], ...]
    bytes: int


class Ledger:
    """`listing` is None until a whole pass has seen one state of the model."""

    def __init__(self, on_change: Callable[[Checksum], None]) -> None:
        self._on_change = on_change
        self.listing: Listing | None = None
        self._latest: dict[str, Checksum] = {}
        self._expected: dict[str, int] = {}
        self._seen: set[str] = set()
        self._mixed = False  # this pass may hold parameters from before and after a replacement

    def enter(self, checksums: Iterable[Checksum]) -> None:
        changed = False
        for now in checksums:
            before, self._latest[now.name] = self._latest.get(now.name), now
            self._seen.add(now.name)
            if before is None:
                self._expected[now.name] = now.value
                self._mixed |= self.listing is not None
            elif before.place == now.place:
                changed |= now.value != before.value
                if now.value != before.value == self._expected[now.name]:
                    self._on_change(now)
            elif (_form(before), before.value) != (_form(now), now.value):
                self._expected[now.name] = now.value
                self._mixed = True
        if self._mixed:
            self.listing = None
        elif changed and self.listing:
            self.listing = self._list()

    def end_pass(self, *, disturbed: bool) -> None:
        outdated = self.listing is None or len(self._seen) != len(self._latest)
        if outdated and not (self._mixed or disturbed):
            self._latest = {name: one for name, one in self._latest.items() if name in self._seen}
            self._expected = {name: self._expected[name] for name in self._latest}
            self.listing = self._list()
        self._seen, self._mixed = set(), False

    def _list(self) -> Listing:
        parameters = tuple((name, one.value) for name, one in self._latest.items())
        layout = _hash(sorted((name, *_form(one)) for name, one in self._latest.items()))
        size = sum(math.prod(one.place.shape) * one.place.itemsize for one in self._latest.values())
        return Listing(layout, _hash([layout, *sorted(parameters)]), parameters, size)


def _form(checksum: Checksum) -> tuple[str, tuple[int, ...]]:
    return checksum.place.dtype, checksum.place.shape


def _hash(values: Iterable[object]) -> int:
    text = "\n".join(map(ascii, values))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
