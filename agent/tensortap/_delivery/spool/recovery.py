"""Delivers or bounds what dead processes left in a spool, and reports those that crashed.

A directory is delivered where it lies, under its own lock, and is let go at the first failure. So
two processes never send it at once, and one that cannot reach its receiver keeps it from no other.
"""

import contextlib
import itertools
import math
import os
import random
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from tensortap._base.guard import guard, report_dropped
from tensortap._delivery.destination import Destination
from tensortap._delivery.settings import Settings
from tensortap._delivery.spool import crash, deaths, files
from tensortap._delivery.spool.directory import Directory, Found, Root, owner_of, route_of
from tensortap._delivery.spool.files import BatchFile, Priority
from tensortap._delivery.spool.journal import DEFAULT_BYTES
from tensortap._delivery.transport import Client
from tensortap_proto.otlp import LONGEST_REQUESTED_DELAY, Delivery, Refused, TryAgain
from tensortap_proto.wire import Batch

_LONGEST_KEPT = 7 * 24 * 3600
_INTERVAL, _HURRIED_INTERVAL = 2.0, 0.2
_PRUNING_INTERVAL = 30.0
_REST_PER_WORK, _LONGEST_REST = 50, 30.0  # Failed sweeps take at most 2% of a core.
_TURN = 2.0  # seconds of other batches, after which it looks for new errors again
_MOST_PASSED_OVER = 4  # batches of a signal that keep failing, before it counts as an outage


class SpoolRecovery:
    """Sweeps a spool for dead processes' directories, and delivers them.

    `destinations` has one for each signal that it may send, and any number for "heartbeat".
    In the default spool it takes only their route and `owner`, and any further `routes` of any
    owner. While they cannot be delivered, those batches are together kept within `limit`.
    """

    def __init__(
        self,
        root: Root,
        destinations: Sequence[Destination],
        *,
        limit: int = DEFAULT_BYTES,
        owner: str | None = None,
        routes: Iterable[str] = (),
    ) -> None:
        self.lost = 0  # records
        self._root, self._limit = root, limit
        self._clients = [Client(destination) for destination in destinations]
        self._route, self._owner = route_of(destinations), owner or owner_of(destinations)
        self._routes = set(routes)
        self._unfinished: dict[str, dict[Path, Delivery]] = defaultdict(dict)  # by signal
        self._failed: set[str] = set()  # the signals that are not tried again in this sweep
        self._passed_over: set[Path] = set()  # and likewise the batches
        self._is_idling = False  # whether the latest sweep failed, and delivered nothing
        self._not_before = self._next_pruning = 0.0
        self._stopped, self._due = threading.Event(), threading.Event()
        self._awaited: list[threading.Event] = []  # each is set after the next sweep
        self._thread: threading.Thread | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """The recovery of an agent that has a spool."""
        assert settings.spool_root is not None
        destinations = settings.destinations + settings.heartbeat_destinations
        return cls(settings.spool_root, destinations, limit=settings.spool_bytes)

    def start(
        self,
        *,
        is_wanted: Callable[[], bool] = lambda: True,
        chore: Callable[[], None] = lambda: None,
    ) -> None:
        """Sweep now and every two seconds, whenever `is_wanted`. `chore` runs as often."""
        self._thread = threading.Thread(
            target=self._run, args=(is_wanted, chore), name="tensortap-recovery", daemon=True
        )
        self._thread.start()

    def linger(self, deadline: float) -> None:
        """Wait for one more sweep, unless they are failing: a child may just have ended."""
        if self._thread and not self._failed:
            self._awaited.append(swept := threading.Event())
            self._due.set()
            swept.wait(max(deadline - time.monotonic(), 0))

    def stop(self, deadline: float) -> None:
        self._stopped.set()
        self._due.set()
        for client in self._clients:
            client.close()
        if self._thread:
            self._thread.join(max(deadline - time.monotonic(), 0))

    def is_ours(self, found: Found) -> bool:
        """Whether this recovery delivers that directory, once its process is dead."""
        is_own = found.route == self._route and found.owner in (None, self._owner)
        return self._root.chosen or is_own or found.route in self._routes

    def sweep(self) -> bool:
        """Try each dead process's batches once, errors first. Returns whether none failed."""
        self._failed.clear()
        self._passed_over.clear()
        self._is_idling = True
        while True:
            left = [
                found for found in self._ours() if self._visit(found, Priority.ERRORS, math.inf)
            ]
            until = time.monotonic() + _TURN
            for found in left:
                self._visit(found, Priority.BULK, until)
            if time.monotonic() < until or self._failed or self._stopped.is_set():
                break
        for client in self._clients:
            client.disconnect()
        if not self._failed:
            self._is_idling = False
        if time.monotonic() >= self._next_pruning and not self._stopped.is_set():
            self._next_pruning = time.monotonic() + _PRUNING_INTERVAL
            self._prune()
        return not (self._failed or self._passed_over)

    def sweep_until(self, deadline: float) -> bool:
        """In place of `start`, sweep on this thread. Returns whether all went by `deadline`."""
        timer = threading.Timer(max(deadline - time.monotonic(), 0), self.stop, [deadline + 1])
        timer.daemon = True
        timer.start()
        try:
            while not self.sweep():
                if self._stopped.wait(max(self._not_before - time.monotonic(), _HURRIED_INTERVAL)):
                    return False
            return not self._stopped.is_set()
        finally:
            timer.cancel()
            timer.join()

    def _run(self, is_wanted: Callable[[], bool], chore: Callable[[], None]) -> None:
        jitter, pid = random.Random(), os.getpid()
        while not self._stopped.is_set() and pid == os.getpid():  # gevent's threads survive a fork
            began = time.thread_time()
            awaited = [self._awaited.pop() for _ in range(len(self._awaited))]
            with guard:
                chore()
                if is_wanted() and time.monotonic() >= self._not_before:
                    self.sweep()
            for swept in awaited:
                swept.set()
            earned = _REST_PER_WORK * (time.thread_time() - began) if self._is_idling else 0
            self._due.wait(min(max(_INTERVAL, earned), _LONGEST_REST) * jitter.uniform(0.5, 1))
            self._due.clear()

    def _ours(self) -> list[Found]:
        return list(filter(self.is_ours, self._root.directories()))

    def _visit(self, found: Found, last: Priority, until: float) -> bool:
        """Deliver from errors down to `last`. Returns whether it is dead, and has more."""

        def is_over() -> bool:
            return self._stopped.is_set() or time.monotonic() >= until

        if is_over() or {"logs", "traces", "heartbeat"} <= self._failed:
            return False
        if (directory := Directory.claim(found.path)) is None:
            return False
        is_empty = False
        try:
            with contextlib.suppress(OSError):
                is_reported = self._report_crash(found.path)
                for file in files.listed(found.path):
                    if file.priority <= last and not is_over() and self._can_send(file.signal):
                        self._deliver_file(file)
                is_empty = is_reported and not files.listed(found.path)
        finally:
            directory.release(remove=is_empty)
        return not is_empty

    def _report_crash(self, path: Path) -> bool:
        """Return whether nothing is left to report."""
        if not (path / crash.WORKER).exists():
            return True
        if "logs" in self._failed:
            return False
        if not (path / crash.REPORT).exists() and (found := deaths.of_directory(path)):
            deaths.leave_note(path.parent, *found)
        report, reported = crash.read_report(path), path / "crash.reported"
        # Without an exporter for logs, the collector learns of it as of a vanished worker.
        if report.record and not self._can_send("logs"):
            return not self._root.chosen
        if report.record and not reported.exists():
            if not self._deliver("logs", path / crash.REPORT, Batch(report.record, 1)):
                return False
            crash.write(reported, b"")
        if report.goodbye and not self._say_goodbye(report.goodbye):
            return False
        return self._remove(path / crash.WORKER, "logs")

    def _can_send(self, signal: str) -> bool:
        has_client = signal == "heartbeat" or bool(self._clients_of(signal))
        return has_client and signal not in self._failed

    def _clients_of(self, signal: str) -> list[Client]:
        return [client for client in self._clients if client.destination.signal == signal]

    def _deliver_file(self, file: BatchFile) -> None:
        batch = files.read(file.path)
        if batch is None:
            is_done = True
        elif file.signal == "heartbeat":
            is_done = self._say_goodbye(batch.payload)
        else:
            is_done = self._deliver(file.signal, file.path, batch)
        if is_done:
            self._remove(file.path, file.signal)

    def _deliver(self, signal: str, path: Path, batch: Batch) -> bool:
        if path in self._passed_over:
            return False
        client, unfinished = self._clients_of(signal)[0], self._unfinished[signal]
        delivery = unfinished.pop(path, None) or Delivery(batch)
        before = delivery.accepted
        again = client.deliver(delivery)
        if delivery.accepted > before:
            self._is_idling = False
            for other in unfinished.values():
                other.note_overtaken()
        if again is None:
            if delivery.lost:
                why = f"{client.destination.address} answered {delivery.reason[:300]!r}"
                self._lose(delivery.lost, "refused", why)
            return True
        for gone in [each for each in unfinished if not each.exists()]:
            del unfinished[gone]
        if has_room := len(unfinished) < _MOST_PASSED_OVER:
            unfinished[path] = delivery
        if has_room and again.may_be_the_payload and delivery.is_stuck:
            self._passed_over.add(path)
        else:
            self._note_failure(signal, again)
        return False

    def _say_goodbye(self, heartbeat: bytes) -> bool:
        if "heartbeat" in self._failed:
            return False
        for client in self._clients_of("heartbeat"):
            outcome = client.send(heartbeat)
            if isinstance(outcome, TryAgain):
                self._note_failure("heartbeat", outcome)
                return False
            if not isinstance(outcome, Refused):
                break
        return True

    def _remove(self, path: Path, signal: str) -> bool:
        if not (is_gone := files.remove(path)):  # It would be sent again at every sweep.
            self._note_failure(signal, TryAgain("", after=LONGEST_REQUESTED_DELAY))
        return is_gone

    def _note_failure(self, signal: str, again: TryAgain) -> None:
        self._failed.add(signal)
        self._not_before = max(self._not_before, time.monotonic() + again.requested_delay)

    def _prune(self) -> None:
        everyone = self._root.directories()
        deaths.expire_notes(self._root)
        if expired := _expire(everyone):
            self._lose(expired, "expired", "no process delivered them within a week")
        if self._failed:
            ours = filter(self.is_ours, everyone)
            if dropped := _trim(ours, self._limit):
                self._lose(dropped, "spool_full", "dead processes left more than the spool holds")

    def _lose(self, records: int, cause: str, why: str) -> None:
        self.lost += records
        report_dropped(f"adopted.{cause}", records, why)


def _expire(everyone: Iterable[Found]) -> int:
    """Remove the directories that have been dead for a week. Returns the records that they held."""
    dropped = 0
    for found in everyone:
        with contextlib.suppress(OSError):
            if found.keep or time.time() - found.path.stat().st_mtime < _LONGEST_KEPT:
                continue
            with _claimed(found.path) as is_dead:
                if is_dead:
                    dropped += sum(map(_drop, files.listed(found.path)))
                    shutil.rmtree(found.path)
    return dropped


def _trim(ours: Iterable[Found], limit: int) -> int:
    """Drop the oldest of those that matter least first. Returns the records dropped."""
    sizes: dict[BatchFile, int] = {}
    for found in ours:
        if found.keep:
            continue
        with contextlib.suppress(OSError), _claimed(found.path) as is_dead:
            listed = files.listed(found.path) if is_dead else []
            sizes |= {file: files.footprint(file.path.lstat().st_size) for file in listed}
    dropped, left = 0, sum(sizes.values())
    in_order = sorted(sizes, key=lambda file: -file.priority)
    for path, group in itertools.groupby(in_order, lambda file: file.path.parent):
        if left <= limit:
            break
        with contextlib.suppress(OSError), _claimed(path) as is_dead:
            for file in group:
                if left > limit:
                    # One that another process has claimed is on its way.
                    dropped += _drop(file) if is_dead and file.path.exists() else 0
                    left -= sizes[file]
    return dropped


def _drop(file: BatchFile) -> int:
    batch = files.read(file.path)
    return batch.records if files.remove(file.path) and batch else 0


@contextlib.contextmanager
def _claimed(path: Path) -> Iterator[bool]:
    directory = Directory.claim(path)
    try:
        yield directory is not None
    finally:
        if directory:
            directory.release()
