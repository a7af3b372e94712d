"""Reports for a worker in which one thread holds the GIL, from a process of `gil_watchdog`.

It sends the worker's heartbeats, reports the hang when that is due, and ends as soon as the worker
runs Python again or has died.
"""

import contextlib
import math
import os
import pickle
import re
import signal
import statistics
import time
from pathlib import Path

from tensortap._base.records import LogRecord, Severity
from tensortap._base.redaction import redact, use_patterns
from tensortap._delivery.encode import Envelope, Limits, LogEncoder
from tensortap._delivery.spool import crash, step_ring
from tensortap._delivery.transport import NetworkTransport
from tensortap.fleet import py_spy, stacks
from tensortap.fleet.gil_watchdog import FILES, HANG, PULSE, Pulse
from tensortap.fleet.heartbeat import read_reply
from tensortap.fleet.stuck_steps import COMPILING_PATIENCE, HANG_STACK, attributes_of, fitting
from tensortap_proto import attributes as names
from tensortap_proto import hangs
from tensortap_proto.fleet_pb2 import Hang, Heartbeat, Position
from tensortap_proto.otlp import Accepted
from tensortap_proto.stored_pb2 import LastStep, LastSteps

_PAUSE = 0.25
_LOOKS = 3  # before it acts, in which a worker that has only been paused runs again
_RETRY, _LONGEST_INTERVAL = 2.0, 10.0


class _Worker:
    """The process, as /proc shows it. Every method raises OSError once it has ended."""

    def __init__(self, pid: int, descriptors: dict[str, int]) -> None:
        self.pid, self._descriptors = pid, descriptors

    def file(self, name: str) -> Path:
        path = Path(f"/proc/{self.pid}/fd/{self._descriptors[name]}")
        if name not in str(path.readlink()):
            raise FileNotFoundError(name)
        return path

    def pulse(self) -> Pulse:
        found: Pulse = pickle.loads(self.file(PULSE).read_bytes())
        return found

    def wakings(self, thread: int) -> int:
        """A thread that waits for the GIL wakes every 5 ms to ask for it.

        One that is stopped, starved or waiting for swap does not, and others may run meanwhile.
        """
        status = Path(f"/proc/{self.pid}/task/{thread}/status").read_text(errors="replace")
        found = re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)
        return int(found[1]) if found else 0


class _Reporter:
    """Sends the worker's heartbeats, and its hang once that is due."""

    def __init__(self, worker: _Worker, pulse: Pulse) -> None:
        self._worker, self._pulse, self._config = worker, pulse, pulse.config
        use_patterns(pulse.patterns)
        self._heartbeat = Heartbeat.FromString(pulse.heartbeat)
        self._transports = list(map(NetworkTransport, self._config.heartbeats))
        self._last = self._read_steps()
        self._step = next((s for s in self._last.steps.steps if s.state == LastStep.OPEN), None)
        self._position = self._locate()
        self._usual = usual_seconds(self._last.steps, self._step) if self._step else 0.0
        self._hang: Hang | None = None
        self._has_stacks = False
        self._beat_due = 0.0
        self._is_settled = False  # the hang has reached somebody

    def work(self) -> None:
        now_ns = time.monotonic_ns() + self._pulse.clock_offset_ns
        began_ns = self._pulse.monotonic_ns + self._pulse.clock_offset_ns
        began_ns = max(began_ns, self._step.start_unix_micro * 1000 if self._step else 0)
        self._position.millis = max(now_ns - began_ns, 0) // 10**6
        if not self._has_stacks and self._position.millis / 1000 >= self._stacks_due():
            self._has_stacks, self._beat_due = True, 0
            self._read_stacks()
        if self._hang is None and self._position.millis / 1000 >= self._limit():
            self._hang = Hang(noticed_unix_micro=now_ns // 1000, usual_seconds=self._usual)
            self._hang.position.CopyFrom(self._position)
            self._hang.position.request_ids.extend(fitting(self._last.open_requests))
            self._hang.last_steps = self._last.steps.SerializeToString()
            self._worker.file(HANG).write_bytes(self._hang.SerializeToString())
            self._beat_due = 0
        if time.monotonic() < self._beat_due:
            return
        if self._hang and not (self._is_settled or self._config.is_rank):
            self._report(self._hang)
        interval, compares_ranks = self._beat(now_ns)
        if self._hang and not self._is_settled and self._config.is_rank:
            self._is_settled = compares_ranks
            if not compares_ranks:
                self._report(self._hang)
        is_waiting = self._hang and not self._is_settled
        self._beat_due = time.monotonic() + (min(interval, _RETRY) if is_waiting else interval)

    def _stacks_due(self) -> float:
        """For the report, or earlier if other ranks may be waiting for this one."""
        may_be_awaited = self._config.is_rank and not (self._usual or self._pulse.is_habit)
        if may_be_awaited and self._position.steps:
            return min(self._config.floor, self._limit())
        return self._limit()

    def _limit(self) -> float:
        config = self._config
        if self._position.compiling or not self._position.steps:  # It may be loading its model.
            return COMPILING_PATIENCE * config.stuck_step
        usual = max(config.floor, hangs.FAR_LONGER * self._usual) if self._usual else math.inf
        return min(usual, config.stuck_step)

    def _beat(self, now_ns: int) -> tuple[float, bool]:
        """Return the seconds until the next, and whether the collector compares ranks."""
        heartbeat = self._heartbeat
        heartbeat.standstill.CopyFrom(self._position)
        if self._hang:
            heartbeat.stuck = True
            heartbeat.hang.CopyFrom(self._hang)
            heartbeat.hang.age_millis = (now_ns // 1000 - self._hang.noticed_unix_micro) // 1000
        for transport in self._transports if heartbeat.sequence else ():
            outcome = transport.send(heartbeat.SerializeToString())
            if isinstance(outcome, Accepted) and (reply := read_reply(outcome.body)):
                interval = 0.8 * reply.interval_millis / 1000 or _LONGEST_INTERVAL
                return min(interval, _LONGEST_INTERVAL), reply.compares_ranks
        return _RETRY, False

    def _report(self, hang: Hang) -> None:
        if (destination := self._config.logs) is None:
            self._is_settled = True
            return
        at = hang.position
        model = at.model, at.version or None
        attributes = attributes_of(model, at.stack, self._last.open_requests)
        if hang.last_steps:
            attributes[names.LAST_STEPS] = hang.last_steps
        record = LogRecord(
            1000 * hang.noticed_unix_micro, Severity.ERROR, hangs.message(hang), attributes
        )
        encoded = LogEncoder(Limits(count=128, length=4 * HANG_STACK)).encode([record])
        request = Envelope(self._heartbeat.resource).wrap(encoded, len(encoded[0]))
        with contextlib.closing(NetworkTransport(destination)) as transport:
            if isinstance(transport.send(request), Accepted):
                self._is_settled = hang.reported = True
                self._worker.file(HANG).write_bytes(hang.SerializeToString())

    def _read_steps(self) -> step_ring.Read:
        ring = b""
        if self._config.spool:
            with contextlib.suppress(OSError):
                ring = (self._config.spool / crash.STEPS).read_bytes()
        return step_ring.read(ring)

    def _locate(self) -> Position:
        pulse, step = self._pulse, self._step
        # The ring may have cut the name short.
        own = [one for one in pulse.models if not step or redact(one[0]).startswith(step.model)]
        name, version, steps = min(
            own,
            key=lambda one: len(one[0]) if step else -one[2],
            default=(step.model if step else "", None, 0),
        )
        position = Position(model=redact(name), version=redact(version or ""), holds_gil=True)
        position.steps = max(steps, step.earlier_steps + 1 if step else 0)
        position.state = Position.IN_STEP if step else Position.BETWEEN_STEPS
        position.compiling = pulse.is_compiling
        return position

    def _read_stacks(self) -> None:
        if threads := py_spy.threads_of(self._worker.pid):
            text = stacks.joined((one.name, "".join(one.frames.format())) for one in threads)
            self._position.stack = redact(stacks.shortened(text, HANG_STACK))
            paths = (frame.filename for one in threads for frame in one.frames)
            self._position.compiling = any(map(stacks.is_compiler, paths))


def usual_seconds(last: LastSteps, step: LastStep) -> float:
    """The median of the last steps that were like an open one, or 0 if those are too few."""

    def sizes(one: LastStep) -> tuple[int, int]:
        return one.load or (math.prod(one.shape) if one.shape else 0), one.context

    def is_alike(one: LastStep) -> bool:
        pairs = zip(sizes(one), sizes(step), strict=True)
        is_near = all(theirs / 2 <= own <= 2 * theirs for theirs, own in pairs if own)
        return is_near and (one.model, one.phase, one.state) == (step.model, step.phase, one.ENDED)

    times = [one.micros / 1e6 for one in last.steps if one.earlier_steps and is_alike(one)]
    return statistics.median(times) if sizes(step)[0] and len(times) >= hangs.FEWEST_ALIKE else 0.0


def main(pid: int, *descriptors: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The timer's thread has all blocked.
    worker = _Worker(pid, dict(zip(FILES, descriptors, strict=True)))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # to be killed before the worker
    with contextlib.suppress(OSError):
        pulse, reporter, looks, wakings = worker.pulse(), None, 0, 0
        while worker.pulse().monotonic_ns == pulse.monotonic_ns:
            earlier, wakings = wakings, worker.wakings(pulse.watchdog)
            looks += (is_waiting := wakings > earlier)
            is_due = time.monotonic_ns() - pulse.monotonic_ns > pulse.delay * 1e9
            if is_waiting and is_due and looks > _LOOKS:
                reporter = reporter or _Reporter(worker, pulse)
                reporter.work()
            time.sleep(_PAUSE)
    os._exit(0)
