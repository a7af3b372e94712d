"""When a watch's weights are read, what they should be, and what is reported."""

import contextlib
import hashlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from tensortap._base.clock import now_ns
from tensortap._base.forks import reset_in_child
from tensortap._base.guard import count, guard, warn_once
from tensortap._base.records import AttributeValue, LogRecord, Severity
from tensortap._core import agent as _agent
from tensortap._core import watched
from tensortap._core.checks import check
from tensortap.models.registry import Key, labels
from tensortap.tensors.checksums.scan import Checksum, Parameter, Scan
from tensortap_proto import attributes as names
from tensortap_proto import fleet_pb2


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


SHARE, IDLE_SHARE = 0.0025, 0.005  # of the time that passes
INTERVAL_NS = 400_000_000  # Rare slices, since each starts with cold caches. Under one tick.
_LONGEST_SLICE = 0.01
_MOST_REPORTED = 8  # More is an update that nobody announced, not as many faults.
_NEVER = 2**63


class ChecksumSchedule:
    """`parameters` is None for a model that has no checksums, but a shard and revisions."""

    def __init__(
        self, model: Key, parameters: Iterable[Parameter] | None, shard: Callable[[], str]
    ) -> None:
        self._model, self._shard = model, shard
        self._scan = None if parameters is None else Scan(parameters)
        self._closed_scan: Scan | None = None  # owns memory that a GPU may still write to
        self._ledger = Ledger(self._report)
        self._lock = threading.RLock()
        self._updates = 0  # that are under way
        self._reported: set[str] = set()
        self._revision = ""
        self._sliced_ns, self._debt = 0, 0.0
        self.due_ns = _NEVER  # A step that ends after this calls `slice`.
        _audits.add(self)

    @property
    def on_host(self) -> bool:
        """Whether any thread may call `slice`."""
        return self._scan is not None and self._scan.on_host

    def read_all(self) -> None:
        """Take the weights as they are now to be right. Waits for their devices."""
        with self._lock:
            self._ledger, self._reported = Ledger(self._report), set()
            if scan := self._scan:
                self.due_ns = 0
                scan.restart()
                if (checksums := scan.finish()) is not None:
                    self._ledger.enter(checksums)
                    self._ledger.end_pass(disturbed=scan.disturbed)
                scan.restart()
                self._sliced_ns = now_ns()
                self.due_ns = self._sliced_ns + INTERVAL_NS

    def slice(self, share: float, *, gpus: bool = True) -> None:
        """Read for `share` of the time since the last slice. Waits for no device or thread."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if (scan := self._scan) and not self._updates:
                now, listing = now_ns(), self._ledger.listing
                self.due_ns = now + INTERVAL_NS
                if self._settle(scan):
                    seconds = min((now - self._sliced_ns) / 1e9 * share, _LONGEST_SLICE)
                    self._sliced_ns, seconds = now, seconds - self._debt
                    spent = scan.advance(seconds, gpus=gpus)
                    self._debt = min(max(spent - seconds, 0.0), _LONGEST_SLICE)
                    if scan.on_host:
                        self._settle(scan)
                if self._ledger.listing is not listing:
                    watched.beat_soon()
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def updating(self, revision: str | None) -> Iterator[None]:
        with self._lock:
            self._updates += 1
            before = self._ledger.listing
        watched.beat_soon()
        try:
            yield
        except BaseException:
            revision = None  # Half an update is not that revision.
            raise
        finally:
            with self._lock:
                with guard:
                    self._end_update(revision, before.digest if before else None)
                self._updates -= 1
            watched.beat_soon()

    def describe(self, model: fleet_pb2.Model, sent: Container[int]) -> None:
        # Not under the lock, which an update holds while it waits for a GPU.
        ledger, updating = self._ledger, self._updates > 0
        listing, revision, shard = ledger.listing, self._revision, self._shard()
        updating |= self._updates > 0 or ledger is not self._ledger
        updating |= self._scan is not None and listing is None
        weights = model.weights
        if shard or revision or updating:
            weights.shard, weights.revision, weights.updating = shard, revision, updating
        if listing and listing.parameters and not updating:
            weights.layout, weights.digest = listing.layout, listing.digest
            weights.bytes = listing.bytes
            if listing.digest not in sent:
                for name, checksum in listing.parameters:
                    weights.parameters.add(name=name, checksum=checksum)

    def check(self) -> fleet_pb2.Check:
        scan, listing, states = self._scan, self._ledger.listing, fleet_pb2.Check
        if scan is None:
            return check("checksums", states.OFF, "the watch was given no parameters")
        if not (unread := scan.unread):
            return check("checksums")
        state = states.UNAVAILABLE if listing and not listing.parameters else states.PARTIAL
        why = "packed, offloaded or unreadable"
        if len(unread) == 1:
            return check("checksums", state, f"1 parameter is {why}: {unread[0]}")
        reason = f"{len(unread):,} parameters are {why}, such as {unread[0]}"
        return check("checksums", state, reason)

    def close(self) -> bool:
        """Return whether the devices are done with our memory."""
        with self._lock:
            scan, self.due_ns = self._scan, _NEVER
            if scan:
                scan.restart()
            self._scan, self._closed_scan = None, scan
            return scan is None or scan.collect() is not None

    def _end_update(self, revision: str | None, digest_before: int | None) -> None:
        if self._updates == 1:
            self.read_all()
        listing = self._ledger.listing
        if revision is not None:
            self._revision = revision
        elif self._updates == 1 and listing and listing.digest != digest_before:
            # Named after its result, it is compared only with updates that had the same one.
            self._revision = f"{listing.digest:016x}"
        elif self._updates == 1 and listing is None:
            self._revision = os.urandom(8).hex()

    def _settle(self, scan: Scan) -> bool:
        """Enter what has been read, and return whether no device is still at work."""
        if (checksums := scan.collect()) is None:
            return False
        self._ledger.enter(checksums)
        if scan.complete:
            self._ledger.end_pass(disturbed=scan.disturbed)
            scan.restart()
        return True

    def _report(self, changed: Checksum) -> None:
        model, name = self._model[0], changed.name
        if name not in self._reported and len(self._reported) == _MOST_REPORTED:
            count("tensors.weight_changes_unreported")
            warn_once(
                ("weights", self._model),
                f"more than {_MOST_REPORTED} weights of {model!r} have changed in place, and the "
                "rest go unreported",
            )
        elif agent := _agent.running:
            self._reported.add(name)
            attributes: dict[str, AttributeValue] = {
                **labels(self._model),
                names.FINGERPRINT: ("weights", model, name),
                names.ISSUE_KIND: "weights",
                names.ISSUE_TENSOR: name,
                names.TENSOR_DEVICE: changed.place.device,
            }
            title = f"Weight {name} of {model} changed in place"
            agent.record_log(LogRecord(now_ns(), Severity.ERROR, title, attributes))

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._scan:
            self._scan.restart()  # Another thread may have been half-way through a slice.


def _after_fork() -> None:
    for audit in _audits:
        audit._after_fork()


_audits: weakref.WeakSet[ChecksumSchedule] = weakref.WeakSet()
reset_in_child(_after_fork)
