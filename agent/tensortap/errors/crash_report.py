"""Turns the crash files of a dead process into its crash record and its goodbye."""

import contextlib
import re
import signal
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap.delivery.attributes import Limits
from tensortap.delivery.encoding import Envelope, LogEncoder
from tensortap.errors import crash
from tensortap.logs.record import LogRecord, Severity
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Heartbeat

_MAX_FILE = 4 << 20
_MAX_STACK = 32_000
_GROUPING_FRAMES = 3
_FAULT = re.compile(r"^Fatal Python error: (.{1,100})", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.{1,600})", line (\d{1,9}) in (.{1,600})$', re.MULTILINE)
_KILLED = "Worker was killed"
_WHO_KILLS = "It left no stack. SIGKILL does this, often from the kernel when memory runs out."


@dataclass(frozen=True, slots=True)
class LastWords:
    """Send `record` first, and then `goodbye`, so that a crash is not also a vanished worker."""

    record: bytes | None  # an OTLP logs request with one record; None if it did not crash
    goodbye: bytes | None  # a Heartbeat; None if it never sent one


def last_words(directory: Path) -> LastWords:
    """Read the spool directory of a dead process. The caller must hold its lock.

    Whoever asks again gets the same bytes, so the collector counts the crash once. Damaged or
    missing files give less, and never an error.
    """
    worker, _ = _worker(directory)
    if worker is None:
        return LastWords(None, None)
    record = _read(directory / crash.REPORT) or _record(directory, worker)
    if not worker.sequence:
        return LastWords(record, None)
    worker.sequence, worker.goodbye = min(worker.sequence + 1, 2**63), True
    worker.crashed = record is not None
    return LastWords(record, worker.SerializeToString(deterministic=True))


def note_child_exit(spool: Path, pid: int, status: int) -> None:
    """Record how a child of this process ended: its exit status, or minus its signal."""
    for path in spool.glob(f"*/{crash.WORKER}"):
        found = {pair.key: pair.value for pair in _worker(path.parent)[1].attributes}
        with contextlib.suppress(KeyError):
            who = found[names.HOST_NAME].string_value, found[names.PROCESS_PID].int_value
            if who == (socket.gethostname(), pid):
                crash.write(path.with_name(crash.STATUS), b"%d" % status)


def _worker(directory: Path) -> tuple[Heartbeat | None, Resource]:
    try:
        worker = Heartbeat.FromString(_read(directory / crash.WORKER))
        return worker if worker.resource else None, Resource.FromString(worker.resource)
    except DecodeError:
        return None, Resource()


def _record(directory: Path, worker: Heartbeat) -> bytes | None:
    printed = _read(directory / crash.STACK).decode(errors="replace")
    noted = re.fullmatch(rb"-?\d{1,3}", _read(directory / crash.STATUS))
    status = int(noted[0]) if noted else None
    if fault := _FAULT.search(printed):
        message, attributes = _describe_fault(fault[1], printed[fault.end() :])
    elif worker.goodbye or status == 0:
        return None
    else:
        message, attributes = _describe_end(status)
    attributes |= {names.CATEGORY: "tensortap", names.ISSUE_KIND: "crash"}
    if len(worker.models) == 1:
        attributes[names.MODEL_NAME] = worker.models[0].name
        if worker.models[0].version:
            attributes[names.MODEL_VERSION] = worker.models[0].version
    record = LogRecord(_last_sign_of_life(directory), Severity.FATAL, message, attributes)
    encoded = LogEncoder(Limits(count=128, length=2 * _MAX_STACK)).encode([record])
    request = Envelope(worker.resource).wrap(encoded, len(encoded[0]))
    crash.write(directory / crash.REPORT, request)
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
        return f"{_KILLED}\n{_WHO_KILLS}", {names.FINGERPRINT: ("crash", "killed")}
    if status > 0:
        message, cause = f"Worker exited abruptly with status {status}", str(status)
    else:
        cause = {-known: known.name for known in signal.Signals}.get(status, f"signal {-status}")
        message = f"{_KILLED} by {cause}"
    return message, {names.FINGERPRINT: ("crash", cause)}


def _last_sign_of_life(directory: Path) -> int:
    """Not the present time: a crash may be found days later."""
    latest = 0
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
