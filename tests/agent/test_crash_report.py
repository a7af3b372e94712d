"""What is made of a dead process's crash files."""

import os
import socket

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from tensortap._delivery.encode import Envelope
from tensortap._delivery.spool import crash
from tensortap._delivery.spool.crash import CrashReport, note_child_exit, read_report
from tensortap_proto.fleet_pb2 import Heartbeat, Model
from tests.support.otlp_sink import attributes

RESOURCE = Envelope({"host.name": socket.gethostname(), "process.pid": 7}).resource
STACK = """\
Fatal Python error: Aborted

Thread 0x01 (most recent call first):
  File "/lib/threading.py", line 320 in wait

Current thread 0x02 (most recent call first):
  File "/app/model.py", line {} in forward
  File "/app/serve.py", line 9 in <module>
"""


@pytest.fixture
def left(tmp_path):
    """The directory of a worker that has sent five heartbeats."""
    directory = tmp_path / "dead"
    directory.mkdir()
    beat = Heartbeat(resource=RESOURCE, sequence=5, steps=40, models=[Model(name="gpt2")])
    (directory / crash.WORKER).write_bytes(beat.SerializeToString())
    return directory


def record_of(directory):
    request = ExportLogsServiceRequest.FromString(read_report(directory).record)
    (record,) = request.resource_logs[0].scope_logs[0].log_records
    return record


def test_a_fault_is_blamed_on_the_thread_that_had_it_whatever_the_line(left):
    (left / crash.STACK).write_text(STACK.format(12))
    record = record_of(left)
    assert record.body.string_value == "Worker crashed: Aborted in forward (model.py)"
    assert attributes(record)["exception.stacktrace"].startswith("Current thread")
    assert attributes(record)["tensortap.model.name"] == "gpt2"
    (left / crash.REPORT).unlink()
    (left / crash.STACK).write_text(STACK.format(13))
    fingerprints = [attributes(each)["tensortap.fingerprint"] for each in (record, record_of(left))]
    assert fingerprints[0] == fingerprints[1]


def test_a_kill_is_dated_by_the_last_sign_of_life_and_is_the_same_each_time(left):
    os.utime(left / crash.WORKER, ns=(10**18, 10**18))
    first = read_report(left)
    note_child_exit(left.parent, 7, -6)
    assert read_report(left) == first
    assert record_of(left).time_unix_nano == 10**18
    goodbye = Heartbeat.FromString(first.goodbye)
    assert (goodbye.goodbye, goodbye.sequence, goodbye.steps) == (True, 6, 40)
    assert goodbye.crashed


@pytest.mark.parametrize(
    ("pid", "status", "title"),
    [
        (7, 3, "Worker exited abruptly with status 3"),
        (7, -1, "Worker was killed by SIGHUP"),
        (8, -1, "Worker was killed"),
    ],
)
def test_a_parent_names_how_its_own_child_ended(pid, status, title, left):
    note_child_exit(left.parent, pid, status)
    assert record_of(left).body.string_value.splitlines()[0] == title


def test_a_successful_exit_is_only_a_goodbye(left):
    note_child_exit(left.parent, 7, 0)
    words = read_report(left)
    assert words.record is None
    assert words.goodbye
    assert not Heartbeat.FromString(words.goodbye).crashed


@pytest.mark.parametrize("content", [b"", b"\xff" * 9, b"\x0a\x02\xff\xff"])
def test_a_damaged_identity_gives_no_report(content, left):
    (left / crash.WORKER).write_bytes(content)
    assert read_report(left) == CrashReport(None, None)
