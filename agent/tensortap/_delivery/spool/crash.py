"""The files that show how a process ended, and the crash record that is made of them.

They belong to the spool's stored format.
"""

import contextlib
import faulthandler
import fcntl
import os
import re
import signal
import socket
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap._base import env
from tensortap._base.forks import reset_in_child
from tensortap._base.isolation import Descriptor
from tensortap._base.records import LogRecord, Severity
from tensortap._delivery.encode import Envelope, Limits, LogEncoder
from tensortap._delivery.spool import last_memory, step_ring
from tensortap_proto import attributes as names
from tensortap_proto import replicas
from tensortap_proto.fleet_pb2 import Heartbeat, Model
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import LastSteps, OutOfMemory

WORKER = "crash.worker"  # a Heartbeat: the latest, or else only the resource
STACK = "crash.stack"  # what faulthandler printed; empty until then
STATUS = "crash.status"  # in decimal: the exit status, or minus the signal
REPORT = "crash.report"  # the export request that was first made of the others
STEPS = "crash.steps"  # see step_ring.py; absent before the first step
MEMORY = "crash.memory"  # a LastMemory
FILES = (WORKER, STACK, STATUS, REPORT, STEPS, MEMORY)

_MAX_FILE = 4 << 20
_MAX_STACK = 32_000
_GROUPING_FRAMES = 3
_FAULT = re.compile(r"^Fatal Python error: (.{1,100})", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.{1,600})", line (\d{1,9}) in (.{1,600})$', re.MULTILINE)
_KILLED = "Worker was killed"
_BY_SIGKILL = ("crash", "killed")
_WHO_KILLS = "It left no stack. SIGKILL does this, often from the kernel when memory runs out."


class _Output:
    """faulthandler's file. Nothing else holds it, so it closes when the program sets another."""

    def __init__(self, path: Path) -> None:
        # faulthandler cannot check its descriptor. If a daemon closes it, a high number is the
        # last to be given to a file of the program's.
        low = _create(path)
        try:
            high = min(os.sysconf("SC_OPEN_MAX"), 1024) * 7 // 8
            self.descriptor = Descriptor(fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, high))
        finally:
            os.close(low)

    def fileno(self) -> int:
        return self.descriptor.number

    def __del__(self) -> None:
        try:  # noqa: SIM105 - at exit, the modules' globals may be gone
            self.descriptor.close()
        except (AttributeError, TypeError):
            pass


_output: "weakref.ref[_Output] | None" = None
_current: "CrashFiles | None" = None


class CrashFiles:
    """Writes the files that, until `close`, mark this process's death as a crash.

    No method raises OSError.
    `resource` is an encoded Resource. A `forked` child, such as a data loader's, is often killed
    on purpose, so only its faults count until it has been given a heartbeat to `note`.
    """

    def __init__(
        self, directory: Path, resource: bytes, *, forked: bool, faulthandler: bool = True
    ) -> None:
        global _current
        self._directory: Path | None = directory
        self._memory = OutOfMemory()
        self._copied: bytes | None = None  # the steps as last written, where they are not mapped
        _current = self
        self._keep(Heartbeat(resource=resource, goodbye=forked))
        if env.flag("TENSORTAP_FAULTHANDLER", default=True) and faulthandler:
            with contextlib.suppress(OSError):
                _print_faults_to(directory / STACK)

    def note(self, heartbeat: Heartbeat) -> None:
        """Keep a heartbeat that is about to be sent, for the goodbye that must follow it."""
        kept = Heartbeat()
        kept.CopyFrom(heartbeat)
        del kept.models[:]
        kept.models.extend(
            Model(
                name=model.name,
                version=model.version,
                steps=model.steps,
                configuration=model.configuration,
            )
            for model in heartbeat.models
        )
        self._keep(kept)

    def map_steps(self) -> memoryview | None:
        """Memory for the last steps that outlives the process, if the disk is fit for that."""
        ring = step_ring.mapped(self._directory / STEPS) if self._directory else None
        if ring is None and self._directory and not (self._directory / STEPS).exists():
            self._copied = b""
        return ring

    def note_host(self, steps: Callable[[], bytes]) -> None:
        """Every few seconds, keep the figures of memory, and the `steps` unless they are mapped."""
        if last_memory.differs((now := last_memory.now()).figures, self._memory):
            self._memory = now.figures
            self._write(MEMORY, now.SerializeToString())
        if self._copied is not None and (ring := steps()) != self._copied:
            self._copied = ring
            self._write(STEPS, step_ring.as_copy(ring))

    def renew(self) -> None:
        """Give faulthandler a new descriptor if the program has closed the last."""
        output, directory = _output and _output(), self._directory
        if output and directory and not output.descriptor.is_ours:
            with contextlib.suppress(OSError):
                _print_faults_to(directory / STACK)

    def close(self) -> None:
        """The process is ending on purpose, or its agent is.

        faulthandler stays enabled, on a file that is gone: to disable it would also remove the
        handlers that a library has installed since.
        """
        directory, self._directory = self._directory, None
        if directory is not None:
            for name in FILES:
                with contextlib.suppress(OSError):
                    (directory / name).unlink()

    def _keep(self, heartbeat: Heartbeat) -> None:
        self._write(WORKER, heartbeat.SerializeToString())

    def _write(self, name: str, content: bytes) -> None:
        if (directory := self._directory) is not None:
            write(directory / name, content)
            if self._directory is None:  # Another thread closed it meanwhile.
                with contextlib.suppress(OSError):
                    (directory / name).unlink()


def expect_end(expected: bool) -> None:
    """Say whether this process is about to end on purpose, without stopping its agent."""
    if _current is not None and (directory := _current._directory) is not None:
        write(directory / STATUS, b"0" if expected else b"")


def write(path: Path, content: bytes) -> None:
    """Replace a file whole, if the disk allows."""
    partial = path.with_name(f"{path.name}.new")
    try:
        with open(_create(partial), "wb") as file:
            file.write(content)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)


def _print_faults_to(path: Path) -> None:
    global _output
    # faulthandler has a single output, and an application that chose one keeps it.
    if faulthandler.is_enabled() and not (_output and _output()):
        return
    if (earlier := _output and _output()) and not earlier.descriptor.is_ours:
        earlier.descriptor.close()  # It forgets its number, which the new one may get.
    output = _Output(path)
    faulthandler.enable(output, all_threads=True)
    _output = weakref.ref(output)


def _part_from_parent() -> None:
    """A child's fault is not its parent's."""
    global _current
    if _current is not None:
        _current._directory, _current = None, None
    if _output and _output():
        with contextlib.suppress(OSError):
            _print_faults_to(Path(os.devnull))


reset_in_child(_part_from_parent)


@dataclass(frozen=True, slots=True)
class CrashReport:
    """The error record and the last heartbeat that are sent for a dead process.

    Send `record` first, and then `goodbye`, so that a crash is not also a vanished worker.
    """

    record: bytes | None  # an OTLP logs request with one record; None if it did not crash
    goodbye: bytes | None  # a Heartbeat; None if it never sent one


def read_report(directory: Path) -> CrashReport:
    """Read the spool directory of a dead process. The caller must hold its lock.

    Whoever asks again gets the same bytes, so the collector counts the crash once. Damaged or
    missing files give less, and never an error.
    """
    worker, resource = read_worker(directory)
    if worker is None:
        return CrashReport(None, None)
    record = _read(directory / REPORT) or _record(directory, worker, resource)
    if not worker.sequence:
        return CrashReport(record, None)
    worker.sequence, worker.goodbye = min(worker.sequence + 1, 2**63), True
    worker.crashed = record is not None
    return CrashReport(record, worker.SerializeToString(deterministic=True))


def note_child_exit(spool: Path, pid: int, status: int) -> None:
    """Record how a child of this process ended: its exit status, or minus its signal."""
    for path in spool.glob(f"*/{WORKER}"):
        _, resource = read_worker(path.parent)
        who = resource.get(names.HOST_NAME), resource.get(names.PROCESS_PID)
        if who == (socket.gethostname(), str(pid)):
            write(path.with_name(STATUS), b"%d" % status)


def read_worker(directory: Path) -> tuple[Heartbeat | None, dict[str, str]]:
    """Return the kept heartbeat, and the strings and integers of its resource as text."""
    try:
        worker = Heartbeat.FromString(_read(directory / WORKER))
        pairs = Resource.FromString(worker.resource).attributes
    except DecodeError:
        return None, {}
    return worker if worker.resource else None, {
        pair.key: str(pair.value.int_value)
        if pair.value.HasField("int_value")
        else pair.value.string_value
        for pair in pairs
    }


def describe(directory: Path, worker: Heartbeat) -> tuple[str, dict[str, Any]] | None:
    """Return the message and the attributes of a dead process's crash, or None if it had none."""
    printed = _read(directory / STACK).decode(errors="replace")
    noted = re.fullmatch(rb"-?\d{1,3}", _read(directory / STATUS))
    status = int(noted[0]) if noted else None
    if fault := _FAULT.search(printed):
        return _describe_fault(fault[1], printed[fault.end() :])
    return None if worker.goodbye or status == 0 else _describe_end(status)


def _record(directory: Path, worker: Heartbeat, resource: dict[str, str]) -> bytes | None:
    if (described := describe(directory, worker)) is None:
        return None
    message, attributes = described
    if replica := resource.get(names.REPLICA):
        part = replicas.part(resource.get(names.ROLE, "a worker"), resource.get(names.RANK, ""))
        message += (
            f"\nProcess {resource.get(names.PROCESS_PID)} was {part} of the replica {replica}."
        )
    attributes |= {names.CATEGORY: "tensortap", names.ISSUE_KIND: IssueKind.CRASH.value}
    if len(worker.models) == 1:
        attributes[names.MODEL_NAME] = worker.models[0].name
        if worker.models[0].version:
            attributes[names.MODEL_VERSION] = worker.models[0].version
    steps, open_requests = step_ring.read(_read(directory / STEPS))
    time_ns = _last_sign_of_life(directory, steps)
    if attributes[names.FINGERPRINT] == _BY_SIGKILL and (
        oom := last_memory.of_kill(_read(directory / MEMORY), dead_for_ns=time.time_ns() - time_ns)
    ):
        steps.out_of_memory.CopyFrom(oom)
    if steps.ByteSize():
        attributes[names.LAST_STEPS] = steps.SerializeToString(deterministic=True)
    if open_requests:
        attributes[names.REQUEST_ID] = tuple(dict.fromkeys(open_requests))
    record = LogRecord(time_ns, Severity.FATAL, message, attributes)
    encoded = LogEncoder(Limits(count=128, length=2 * _MAX_STACK)).encode([record])
    request = Envelope(worker.resource).wrap(encoded, len(encoded[0]))
    write(directory / REPORT, request)
    return request


def _describe_fault(fault: str, printed: str) -> tuple[str, dict[str, Any]]:
    # The thread that faulted goes first. One that Python did not start is not among them.
    threads = sorted(printed.strip().split("\n\n"), key=lambda t: not t.startswith("Current"))
    frames = _FRAME.findall(threads[0]) if threads[0].startswith("Current") else []
    places = [f"{function} ({Path(file).name})" for file, _, function in frames[:_GROUPING_FRAMES]]
    attributes: dict[str, Any] = {
        names.FINGERPRINT: ("crash", fault, *places),
        names.ERROR_TYPE: fault,
        names.EXCEPTION_STACKTRACE: "\n\n".join(threads)[:_MAX_STACK],
    }
    if not frames:
        return f"Worker crashed: {fault}", attributes
    file, line, function = frames[0]
    where = {names.CODE_FILE: file, names.CODE_LINE: int(line), names.CODE_FUNCTION: function}
    return f"Worker crashed: {fault} in {places[0]}", attributes | where


def _describe_end(status: int | None) -> tuple[str, dict[str, Any]]:
    if status is None or status == -signal.SIGKILL:  # One issue, whoever saw the status.
        return f"{_KILLED}\n{_WHO_KILLS}", {names.FINGERPRINT: _BY_SIGKILL}
    if status > 0:
        message, cause = f"Worker exited abruptly with status {status}", str(status)
    else:
        cause = {-known: known.name for known in signal.Signals}.get(status, f"signal {-status}")
        message = f"{_KILLED} by {cause}"
    return message, {names.FINGERPRINT: ("crash", cause)}


def _last_sign_of_life(directory: Path, steps: LastSteps) -> int:
    """Not the present time: a crash may be found days later."""
    # A write to a mapped file need not change its time.
    latest = max([0, *(1000 * (step.start_unix_micro + step.micros) for step in steps.steps)])
    with contextlib.suppress(OSError):
        for path in directory.iterdir():
            with contextlib.suppress(OSError):
                latest = max(latest, path.stat().st_mtime_ns)
    return min(latest, 2**63)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_FILE)
    except OSError:
        return b""
