import errno
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensortap as tap
from tensortap._core import agent as _agent
from tensortap._delivery.spool import files
from tensortap._delivery.spool.directory import Root
from tensortap._delivery.spool.files import Priority
from tensortap._delivery.spool.journal import Spool
from tensortap_proto.wire import Batch


@pytest.fixture(autouse=True)
def _no_timeout(monkeypatch):
    """A stalled request that timed out would be sent again, and the sink would keep both."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")


def _on_disk(spool_dir):
    return b"".join(path.read_bytes() for path in spool_dir.glob("*/[0-2]-*"))


def _persist():
    assert _agent.current().pipeline.persist(time.monotonic() + 20)


def test_an_outage_is_spooled_privately_and_replayed_in_order(fleet, spool_dir, monkeypatch):
    # A sender tries another batch beside one that keeps failing, and the outage may end on that.
    monkeypatch.setattr("tensortap_proto.otlp._STUCK_AFTER", 10**6)
    monkeypatch.setenv("TENSORTAP_TOKEN", "the-ingest-token")
    fleet.refuse()
    tap.init(endpoint=fleet.endpoint, batch_size=100, flush_interval=0.01)
    for number in range(3050):
        tap.begin("op", f"span {number}", prompt="x" * 8000).end()  # more than memory holds
    while b"span 3049" not in _on_disk(spool_dir):  # with no flush
        assert not tap.counters().keys() - {"spans.retries"}
        time.sleep(0.05)
    assert not tap.flush(0)
    # Each heartbeat writes a .new file and renames it, so that one may be gone when it is read.
    paths = [path for path in spool_dir.rglob("*") if path.suffix != ".new"]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}
    written = [path for path in paths if path.match("[c0-2]*") and path.is_file()]
    assert not any(b"the-ingest-token" in path.read_bytes() for path in written)
    fleet.accept()
    assert tap.shutdown(20)
    assert [span.name for span in fleet.spans] == [f"span {number}" for number in range(3050)]
    assert list(spool_dir.iterdir()) == []


def test_a_full_spool_keeps_errors_longest_and_reports_its_drops(fleet, spool_dir, monkeypatch):
    monkeypatch.setenv("TENSORTAP_SPOOL_BYTES", "400000")
    fleet.stall(lambda request: request.signal != "heartbeat")
    tap.init(endpoint=fleet.endpoint)
    for number in range(60):
        tap.logger().error(f"error {number}")
        if number < 10:
            tap.logger().warning(f"warning {number}")
        tap.begin("op", str(number), prompt="x" * 8000).end()
        _persist()
        assert len(_on_disk(spool_dir)) <= 400_000
    dropped = tap.counters()["spans.spool_full"]
    fleet.wait_for(lambda: any(b.dropped == dropped and b.spool_bytes for b in fleet.heartbeats))
    fleet.accept()
    assert not tap.shutdown(20)
    assert (len(fleet.logs), len(fleet.spans)) == (70, 60 - dropped)
    assert fleet.spans[-1].name == "59"
    assert fleet.heartbeats[-1].spool_bytes == 0


def test_errors_alone_stay_within_the_bound(sink, spool_dir, monkeypatch):
    monkeypatch.setenv("TENSORTAP_SPOOL_BYTES", "100000")
    sink.stall()
    tap.init(endpoint=sink.endpoint)
    for number in range(200):
        tap.logger().error(f"error {number} {'x' * 1000}")
    _persist()
    assert len(_on_disk(spool_dir)) <= 100_000
    sink.accept()
    assert not tap.shutdown(20)
    assert len(sink.logs) + tap.counters()["error_logs.spool_full"] == 200


def test_a_durable_spool_refuses_instead_of_dropping_and_keeps_room_for_errors(spool_dir):
    spool = Spool(Root(spool_dir), "0" * 12, limit=100 * 4096, durable=True)
    spool.add_evictor(Priority.BULK, lambda: pytest.fail("asked to drop a batch"))

    def fill(priority):
        with ThreadPoolExecutor(4) as pool:
            written = pool.map(lambda _: spool.write(Batch(b"x", 1), priority, "logs"), range(120))
            return len(list(filter(None, written)))

    assert (fill(Priority.BULK), fill(Priority.ERRORS)) == (90, 10)
    spool.close()
    assert len(files.listed(spool.directory.path)) == 100


def test_a_spool_that_cannot_be_made_costs_only_the_spool(sink, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORTAP_SPOOL_DIR", str(tmp_path / "file" / "spool"))
    sink.refuse(times=2)
    tap.init(endpoint=sink.endpoint)
    tap.logger().error("kept")
    tap.begin("op", "kept").end()
    assert tap.shutdown(20)
    assert (len(sink.logs), len(sink.spans)) == (1, 1)
    assert "cannot write to its spool" in caplog.text


def test_a_disk_that_fills_in_the_middle_of_a_record_loses_and_repeats_nothing(sink, worker):
    script = """
import json, resource
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
for number in range(50):
    log.error(f"{number} {'x' * 60 * number}")
    tap.begin("op", "span", prompt="x" * 3000).end()
print(json.dumps([tap.flush(20), tap.counters()]))
"""
    sink.refuse(times=4)
    flushed, counters = json.loads(worker(sink, script).communicate(timeout=60)[0])
    assert flushed
    assert counters["spool.write_errors"]
    assert sorted(int(log.body.string_value.split()[0]) for log in sink.logs) == list(range(50))
    assert len(sink.spans) == 50


def test_on_a_full_disk_spans_make_way_for_an_error(agent, spool_dir, monkeypatch):
    agent.stall()
    for name in ("on its way", "waiting"):
        tap.begin("op", name).end()
        _persist()
    append = files.append

    def append_if_room(descriptor, content):
        if len(list(spool_dir.glob("*/2-*"))) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(descriptor, content)

    monkeypatch.setattr(files, "append", append_if_room)
    tap.logger().error("the error")
    _persist()
    assert b"the error" in _on_disk(spool_dir)
    assert tap.counters()["spans.spool_full"] == 1


def test_a_spool_that_is_removed_counts_the_loss_and_comes_back(agent, spool_dir):
    agent.stall()
    tap.begin("op", "on its way").end()
    _persist()
    agent.wait_for(lambda: agent.requests)
    tap.begin("op", "removed").end()
    _persist()
    shutil.rmtree(spool_dir)
    spool = _agent.current().pipeline.spool
    spool.directory.renew(spool.root)
    tap.logger().error("after")
    assert b"after" in _on_disk(spool_dir)
    agent.accept()
    assert not tap.flush(20)
    assert (len(agent.spans), len(agent.logs), tap.counters()["spans.damaged"]) == (1, 1, 1)
