"""Delivers or bounds what dead processes left in a spool, and reports those that crashed.

A directory is delivered where it lies, under its own lock, and is let go at the first failure. So
two processes never send it at once, and one that cannot reach its receiver keeps it from no other.
"""

import contextlib
import itertools
import math
import random
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tensortap._base.guard import guard, report_dropped
from tensortap._delivery.batch import Batch
from tensortap._delivery.client import Client, Delivery
from tensortap._delivery.destination import Destination
from tensortap._delivery.spool import crash, files
from tensortap._delivery.spool.crash import last_words
from tensortap._delivery.spool.directory import Directory, Found, Root, directories, route_of
from tensortap._delivery.spool.files import BatchFile, Rank
from tensortap._delivery.spool.journal import DEFAULT_BYTES
from tensortap._delivery.transport import LONGEST_REQUESTED_DELAY, Refused, TryAgain

_LONGEST_KEPT = 7 * 24 * 3600


def expire(everyone: Iterable[Found]) -> int:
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


def trim(ours: Iterable[Found], limit: int) -> int:
    """Drop the oldest of the highest rank first. Returns the records dropped."""
    sizes: dict[BatchFile, int] = {}
    for found in ours:
        if found.keep:
            continue
        with contextlib.suppress(OSError), _claimed(found.path) as is_dead:
            listed = files.listed(found.path) if is_dead else []
            sizes |= {file: files.footprint(file.path.lstat().st_size) for file in listed}
    dropped, left = 0, sum(sizes.values())
    in_order = sorted(sizes, key=lambda file: -file.rank)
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


_INTERVAL, _HURRIED_INTERVAL = 2.0, 0.2
_PRUNING_INTERVAL = 30.0
_REST_PER_WORK, _LONGEST_REST = 50, 30.0  # Failed sweeps take at most 2% of a core.
_TURN = 2.0  # seconds of other batches, after which it looks for new errors again


class SpoolRecovery:
    """`destinations` has one for each signal that it may send, and any number for "heartbeat".

    In the default spool it takes only their route, and any further `routes`.
    While they cannot be delivered, dead processes' batches are together kept within `limit`.
    """

    def __init__(
        self,
        root: Root,
        destinations: Iterable[Destination],
        *,
        limit: int = DEFAULT_BYTES,
        routes: Iterable[str] = (),
    ) -> None:
        self.lost = 0  # records
        self._root, self._limit = root, limit
        self._lines = [Client(destination) for destination in destinations]
        self._routes = {route_of(line.destination for line in self._lines), *routes}
        self._unfinished: dict[str, tuple[Path, Delivery]] = {}  # by signal
        self._failed: set[str] = set()  # the signals that are not tried again in this sweep
        self._is_idling = False  # whether the latest sweep failed, and delivered nothing
        self._not_before = self._next_pruning = 0.0
        self._stopped, self._rested = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def start(
        self,
        *,
        is_wanted: Callable[[], bool] = lambda: True,
        chore: Callable[[], None] = lambda: None,
    ) -> None:
        """Sweep now and every two seconds, whenever `is_wanted`. `chore` runs as often."""
        self._thread = threading.Thread(
            target=self._run, args=(is_wanted, chore), name="tensortap-adopter", daemon=True
        )
        self._thread.start()

    def linger(self, deadline: float) -> None:
        """Wait for a sweep in progress, so that short programs deliver too."""
        self._rested.wait(max(deadline - time.monotonic(), 0))

    def stop(self, deadline: float) -> None:
        self._stopped.set()
        for line in self._lines:
            line.attempts.stop(deadline)
        if self._thread:
            self._thread.join(max(deadline - time.monotonic(), 0))

    def sweep(self) -> bool:
        """Try each dead process's batches once, errors first. Returns whether none failed."""
        self._failed.clear()
        self._is_idling = True
        while True:
            left = [found for found in self._ours() if self._visit(found, Rank.ERRORS, math.inf)]
            until = time.monotonic() + _TURN
            for found in left:
                self._visit(found, Rank.BULK, until)
            if time.monotonic() < until or self._failed or self._stopped.is_set():
                break
        for line in self._lines:
            line.hang_up()
        if not self._failed:
            self._is_idling = False
        if time.monotonic() >= self._next_pruning and not self._stopped.is_set():
            self._next_pruning = time.monotonic() + _PRUNING_INTERVAL
            self._prune()
        return not self._failed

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
        jitter = random.Random()
        while not self._stopped.is_set():
            began = time.thread_time()
            with guard:
                chore()
                if is_wanted() and time.monotonic() >= self._not_before:
                    if not self._failed:
                        self._rested.clear()
                    self.sweep()
            self._rested.set()
            earned = _REST_PER_WORK * (time.thread_time() - began) if self._is_idling else 0
            self._stopped.wait(min(max(_INTERVAL, earned), _LONGEST_REST) * jitter.uniform(0.5, 1))

    def _everyone(self) -> list[Found]:
        try:
            return directories(self._root.path)
        except OSError:
            return []

    def _is_ours(self, found: Found) -> bool:
        return self._root.chosen or found.route in self._routes

    def _ours(self) -> list[Found]:
        return list(filter(self._is_ours, self._everyone()))

    def _visit(self, found: Found, last: Rank, until: float) -> bool:
        """Deliver up to the rank `last`. Returns whether it is dead, and has more."""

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
                    if file.rank <= last and not is_over() and self._can_send(file.signal):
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
        words, reported = last_words(path), path / "crash.reported"
        # Without an exporter for logs, the collector learns of it as of a vanished worker.
        if words.record and not self._can_send("logs"):
            return not self._root.chosen
        if words.record and not reported.exists():
            if not self._deliver("logs", path / crash.REPORT, Batch(words.record, 1)):
                return False
            crash.write(reported, b"")
        if words.goodbye and not self._say_goodbye(words.goodbye):
            return False
        return self._remove(path / crash.WORKER, "logs")

    def _can_send(self, signal: str) -> bool:
        has_line = signal == "heartbeat" or bool(self._lines_of(signal))
        return has_line and signal not in self._failed

    def _lines_of(self, signal: str) -> list[Client]:
        return [line for line in self._lines if line.destination.signal == signal]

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
        line = self._lines_of(signal)[0]
        begun_at, delivery = self._unfinished.pop(signal, (None, None))
        if delivery is None or begun_at != path:
            delivery = Delivery([batch])
        if again := line.deliver(delivery):
            self._unfinished[signal] = path, delivery
            self._note_failure(signal, again)
            return False
        self._is_idling = False
        if delivery.refused:
            why = f"{line.destination.address} answered {delivery.reason!r}"
            self._lose(delivery.refused, "refused", why)
        return True

    def _say_goodbye(self, heartbeat: bytes) -> bool:
        if "heartbeat" in self._failed:
            return False
        for line in self._lines_of("heartbeat"):
            outcome = line.send(heartbeat)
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
        delay = min(again.after, LONGEST_REQUESTED_DELAY)
        self._not_before = max(self._not_before, time.monotonic() + delay)

    def _prune(self) -> None:
        everyone = self._everyone()
        if expired := expire(everyone):
            self._lose(expired, "expired", "no process delivered them within a week")
        if self._failed:
            ours = filter(self._is_ours, everyone)
            if dropped := trim(ours, self._limit):
                self._lose(dropped, "spool_full", "dead processes left more than the spool holds")

    def _lose(self, records: int, cause: str, why: str) -> None:
        self.lost += records
        report_dropped(f"adopted.{cause}", records, why)
