"""Schedules the checksums of a watch's weights, and reports those that change in place.

A GPU is read only at the end of a step, on that step's stream, so an idle GPU worker reads nothing.
A model that is wholly in host memory is also read by the agent's thread while no step is open.
"""

import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from tensortap._base.clock import now_ns
from tensortap._base.guard import count, guard, warn_once
from tensortap._base.records import AttributeValue, LogRecord, Severity
from tensortap._core import agent
from tensortap._core.checks import check
from tensortap._core.models import labels
from tensortap._core.step import ModelKey
from tensortap.tensors.checksums.buffers import BufferChecksums
from tensortap.tensors.checksums.scan import Checksum, Kind, Parameter, Scan
from tensortap_proto import attributes as names
from tensortap_proto import fleet_pb2
from tensortap_proto.issue_kinds import IssueKind


class Listing(NamedTuple):
    """One state of a model's weights, as heartbeats carry it."""

    layout: int
    digest: int
    parameters: tuple[tuple[str, int], ...]
    bytes: int
    since: float  # by `time.monotonic`


class ExpectedChecksums:
    """Holds the checksum that each parameter should have, and calls `on_change` if one differs.

    `listing` is None until a whole pass has seen one state of the model.
    """

    def __init__(self, on_change: Callable[[Checksum], None]) -> None:
        self._on_change = on_change
        self.listing: Listing | None = None
        self._latest: dict[str, Checksum] = {}
        self._expected: dict[str, int] = {}
        self.changed: set[str] = set()  # in place, and not changed back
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
            if now.value == self._expected[now.name]:
                self.changed.discard(now.name)
            else:
                self.changed.add(now.name)
        if self._mixed:
            self.listing = None
        elif changed and self.listing:
            self.listing = self._list()

    def differs(self, checksums: Iterable[Checksum]) -> bool:
        """Whether any of these has changed in place since it was last entered."""
        pairs = ((self._latest.get(now.name, now), now) for now in checksums)
        return any(old.place == now.place and old.value != now.value for old, now in pairs)

    def end_pass(self, *, disturbed: bool) -> None:
        outdated = self.listing is None or len(self._seen) != len(self._latest)
        if outdated and not (self._mixed or disturbed):
            self._latest = {name: one for name, one in self._latest.items() if name in self._seen}
            self._expected = {name: self._expected[name] for name in self._latest}
            self.changed &= self._seen
            self.listing = self._list()
        self._seen, self._mixed = set(), False

    def _list(self) -> Listing:
        parameters = tuple((name, one.value) for name, one in self._latest.items())
        # Only true parameters, so that agents which read nothing else have the same layout.
        declared = (one for one in self._latest.values() if one.kind is Kind.PARAMETER)
        layout = _hash(sorted((one.name, *_form(one)) for one in declared))
        size = sum(math.prod(one.place.shape) * one.place.itemsize for one in self._latest.values())
        digest = _hash([layout, *sorted(parameters)])
        return Listing(layout, digest, parameters, size, time.monotonic())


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
_QUICK_BYTES = 2**29  # So much host memory is read in about a tenth of a second.
_FIRST_CALLS, _FIRST_TRIES = 2, 6  # A step that does not reach the layers is only a try.
_IDLE_SWITCHES = 2  # one each way
_SETTLED = "+first-call"


class ChecksumSchedule:
    """Reads a model's weights again and again, in short slices, except during an announced update.

    `parameters` is None for a model that has no checksums, but a shard and revisions.
    """

    def __init__(
        self, model: ModelKey, parameters: Iterable[Parameter] | None, shard: Callable[[], str]
    ) -> None:
        self._model, self._shard = model, shard
        self._buffers = BufferChecksums(self._report_buffer)
        self._scan = None if parameters is None else Scan(parameters, self._skips)
        self._parameters = parameters or ()
        self.is_new = parameters is not None  # whether steps must call `begin_call`
        self._calls = self._tries = 0
        self._idle_switches = 0  # changes of mode, in a row, after which nothing was written
        self._writes: dict[str, int] | None = None  # by weight, as the open first call found them
        self._new_mode = False  # the open call is the first since a change of mode
        self._rewritten: set[str] = set()  # by every call
        self._closed_scan: Scan | None = None  # owns memory that a GPU may still write to
        self._expected = ExpectedChecksums(self._report)
        self._lock = threading.RLock()
        self._updates = 0  # that are under way
        self._digest_before: int | None = None  # the first of them began
        self._reported: set[str] = set()
        self._damaged_buffer = self._revision = ""
        self._sliced_ns, self._debt = 0, 0.0
        self.due_ns = _NEVER  # A step that ends after this calls `slice`.

    @property
    def on_host(self) -> bool:
        """Whether any thread may call `slice`."""
        return self._scan is not None and self._scan.on_host

    @property
    def is_on(self) -> bool:
        return self._scan is not None

    @property
    def updating(self) -> bool:
        return self._updates > 0

    @property
    def changed_weight(self) -> str | None:
        """One that has changed in place, outside any update. Any thread may ask."""
        return None if self._updates else min(tuple(self._expected.changed), default=None)

    def read_all(self) -> None:
        """Take the weights as they are now to be right. Waits for their devices."""
        with self._lock:
            self._expected, self._reported = ExpectedChecksums(self._report), set()
            self._damaged_buffer = ""
            if scan := self._scan:
                self.due_ns = 0
                scan.restart()
                if (checksums := scan.finish()) is not None:
                    self._enter(checksums, announced=True)
                    self._expected.end_pass(disturbed=scan.disturbed)
                scan.restart()
                self._sliced_ns = now_ns()
                self.due_ns = self._sliced_ns + INTERVAL_NS

    def slice(self, share: float, *, gpus: bool = True) -> None:
        """Read for `share` of the time since the last slice. Waits for no device or thread."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if (scan := self._scan) and not self._updates and self._writes is None:
                now, listing, constants = now_ns(), self._expected.listing, self._buffers.constants
                self._buffers.steps += gpus  # Only a step's own slice may use them.
                self.due_ns = now + INTERVAL_NS
                if self._settle(scan):
                    seconds = min((now - self._sliced_ns) / 1e9 * share, _LONGEST_SLICE)
                    self._sliced_ns, seconds = now, seconds - self._debt
                    spent = scan.advance(seconds, gpus=gpus)
                    self._debt = min(max(spent - seconds, 0.0), _LONGEST_SLICE)
                    if scan.on_host:
                        self._settle(scan)
                if self._expected.listing is not listing or self._buffers.constants != constants:
                    agent.beat_soon()
        finally:
            self._lock.release()

    def sweep(self) -> None:
        """Read all weights now, if they are in host memory."""
        with self._lock:
            if self.on_host and not self._updates and self._writes is None:
                self._enter(self._read_again(), announced=False)

    def begin_call(self, *, new_mode: bool = False) -> bool:
        """Return whether this step is one of the first, and so must call `end_call`.

        Some models rescale their own weights in their first call, and a few do in every call.
        RWKV does so again with each `new_mode`.
        """
        with self._lock:
            switches = new_mode and self._idle_switches < _IDLE_SWITCHES
            if switches and self._scan:
                self._new_mode = True
            if self._writes is not None or not (self.is_new or self._new_mode):
                return False
            if not self._calls and self._is_quick():  # What has changed by now is a fault.
                self._enter(self._read_again(), announced=False)
            self._writes = self._count_writes()
            return True

    def end_call(self, *, reached_layers: bool) -> None:
        """Take what that step did to the weights to be right."""
        with self._lock:
            before, self._writes = self._writes or {}, None
            first, new_mode, self._new_mode = not self._calls, self._new_mode, False
            if not new_mode:
                self._calls, self._tries = self._calls + reached_layers, self._tries + 1
            self.is_new = self._calls < _FIRST_CALLS and self._tries < _FIRST_TRIES
            if self._updates or not self._scan:
                return
            written = {n for n, now in self._count_writes().items() if before.get(n, now) != now}
            if new_mode:
                written -= self._rewritten
                self._idle_switches = 0 if written else self._idle_switches + 1
                if written:
                    self.begin_update()
                    self.end_update(None)
            elif not first:
                if written:
                    self._rewritten |= written
                    self.read_all()
            # A write through `data` is not counted, and shows only in the values.
            elif (written or self._is_quick()) and self._expected.differs(self._read_again()):
                self.read_all()
                # Replicas that have yet to be called still have the weights of the checkpoint.
                self._revision = self._revision.removesuffix(_SETTLED) + _SETTLED
                agent.beat_soon()

    def begin_update(self) -> None:
        """Read nothing until the matching `end_update`."""
        with self._lock:
            self._updates += 1
            if self._updates == 1:
                listing = self._expected.listing
                self._digest_before = listing.digest if listing else None
        agent.beat_soon()

    def end_update(self, revision: str | None) -> None:
        with self._lock:
            with guard:
                self._take_revision(revision)
            self._updates -= 1
        agent.beat_soon()

    def describe(self, model: fleet_pb2.Model, sent: Container[int]) -> None:
        # Not under the lock, which an update holds while it waits for a GPU.
        expected, updating = self._expected, self._updates > 0
        listing, revision, shard = expected.listing, self._revision, self._shard()
        updating |= self._updates > 0 or expected is not self._expected
        updating |= self._scan is not None and listing is None
        weights = model.weights
        if shard or revision or updating:
            weights.shard, weights.revision, weights.updating = shard, revision, updating
        if listing and listing.parameters and not updating:
            buffers = [(one.name, _form(one), one.value) for one in self._buffers.constants]
            weights.digest = _hash([listing.digest, *buffers]) if buffers else listing.digest
            weights.layout, weights.bytes = listing.layout, listing.bytes
            model.weights_age_millis = round((time.monotonic() - listing.since) * 1000)
            if weights.digest not in sent:
                for name, checksum in listing.parameters:
                    weights.parameters.add(name=name, checksum=checksum)
                for name, form, checksum in buffers:
                    weights.parameters.add(name=name, checksum=checksum, buffer_form=_hash(form))

    def check(self) -> fleet_pb2.Check:
        scan, listing, states = self._scan, self._expected.listing, fleet_pb2.Check
        if scan is None:
            return check("checksums", states.OFF, "the watch was given no parameters")
        if not (unread := scan.unread):
            return check("checksums")
        state = states.UNAVAILABLE if listing and not listing.parameters else states.PARTIAL
        if scan.refusal:
            return check("checksums", state, scan.refusal)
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

    def _skips(self, parameter: Parameter) -> bool:
        return parameter.name in self._rewritten or self._buffers.is_state(parameter)

    def _count_writes(self) -> dict[str, int]:
        return {one.name: one.writes() for one in self._parameters if one.kind.is_weight}

    def _is_quick(self) -> bool:
        listing = self._expected.listing
        small = listing is not None and listing.bytes <= _QUICK_BYTES
        return small and self.on_host and not self._updates

    def _read_again(self) -> list[Checksum]:
        """The weights alone, in one pass that waits for their devices."""
        if not (scan := self._scan):
            return []
        scan.restart()
        checksums = scan.finish() or []
        scan.restart()
        return [one for one in checksums if one.kind.is_weight]

    def _take_revision(self, revision: str | None) -> None:
        if self._updates == 1:
            self.read_all()
        listing = self._expected.listing
        if revision is not None:
            self._revision = revision
        elif self._updates == 1 and listing and listing.digest != self._digest_before:
            # Named after its result, it is compared only with updates that had the same one.
            self._revision = f"{listing.digest:016x}"
        elif self._updates == 1 and listing is None:
            self._revision = os.urandom(8).hex()

    def _settle(self, scan: Scan) -> bool:
        """Enter what has been read, and return whether no device is still at work."""
        if (checksums := scan.collect()) is None:
            return False
        self._enter(checksums, announced=False)
        if scan.complete:
            self._expected.end_pass(disturbed=scan.disturbed)
            scan.restart()
        return True

    def _enter(self, checksums: list[Checksum], *, announced: bool) -> None:
        self._expected.enter(one for one in checksums if one.kind.is_weight)
        if buffers := [one for one in checksums if not one.kind.is_weight]:
            self._buffers.enter(buffers, announced=announced)

    def _report_buffer(self, damaged: Checksum) -> None:
        """Only the first since a load: a model may have one table in every layer, and lose all."""
        if self._damaged_buffer in ("", damaged.name):
            self._damaged_buffer = damaged.name
            self._report(damaged)

    def _report(self, changed: Checksum) -> None:
        model, name = self._model[0], changed.name
        if name not in self._reported and len(self._reported) == _MOST_REPORTED:
            count("tensors.weight_changes_unreported")
            warn_once(
                ("weights", self._model),
                f"more than {_MOST_REPORTED} weights of {model!r} have changed in place, and the "
                "rest go unreported",
            )
        elif running := agent.running:
            self._reported.add(name)
            attributes: dict[str, AttributeValue] = {
                **labels(self._model),
                names.FINGERPRINT: (IssueKind.WEIGHTS.value, model, name),
                names.ISSUE_KIND: IssueKind.WEIGHTS.value,
                names.ISSUE_TENSOR: name,
                names.TENSOR_DEVICE: changed.place.device,
            }
            noun = "Weight" if changed.kind.is_weight else "Buffer"
            what = "changed in place" if changed.kind.is_weight or changed.value else "turned zero"
            title = f"{noun} {name} of {model} {what}"
            running.record_log(LogRecord(now_ns(), Severity.ERROR, title, attributes))

    def after_fork(self) -> None:
        self._lock, self._writes = threading.RLock(), None
        if self._scan:
            self._scan.restart()  # Another thread may have been half-way through a slice.
