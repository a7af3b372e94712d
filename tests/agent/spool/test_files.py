import shutil
from pathlib import Path

import tensortap as tap
from tensortap._base.records import LogRecord, Severity
from tensortap._delivery.encode import Envelope, Limits, LogEncoder
from tensortap._delivery.spool import files
from tensortap_proto import attributes as names
from tensortap_proto.wire import Batch
from tests.support.otlp_sink import attributes

FIXTURE = Path(__file__).parents[2] / "data" / "formats" / "spool-1"
ENVELOPE = Envelope({"service.name": "test"})
RECORDS = LogEncoder(Limits(8, 99)).encode([LogRecord(1, Severity.ERROR, m, {}) for m in "abc"])
FRAMES = [files.frame(ENVELOPE.wrap([], 0), 0), *(files.frame(each, 1) for each in RECORDS)]
CONTENT = files.MAGIC + b"".join(FRAMES)


def _records_before(position):
    ends = [len(files.MAGIC) + sum(map(len, FRAMES[: n + 2])) for n in range(len(RECORDS))]
    whole = [record for record, end in zip(RECORDS, ends, strict=True) if end <= position]
    return Batch(ENVELOPE.wrap(whole, sum(map(len, whole))), len(whole)) if whole else None


def test_a_file_torn_anywhere_gives_its_whole_records():
    for size in range(len(CONTENT) + 1):
        batch, _ = files.parse(CONTENT[:size])
        assert (batch if batch and batch.records else None) == _records_before(size)


def test_a_changed_byte_is_noticed_and_costs_no_earlier_record():
    for position in range(len(CONTENT)):
        damaged = bytearray(CONTENT)
        damaged[position] ^= 0x40
        assert files.parse(bytes(damaged)) == (_records_before(position), False)


def test_the_first_format_still_opens(spool_dir, fleet, adopt):
    shutil.copytree(FIXTURE, spool_dir, dirs_exist_ok=True, copy_function=shutil.copy)
    assert adopt(fleet)
    crashes = [log for log in fleet.logs if attributes(log).get(names.ISSUE_KIND) == "crash"]
    others = sorted(log.body.string_value for log in fleet.logs if log not in crashes)
    assert others == ["first error", "ordinary log", "second error", "third error"]
    assert len(crashes) == 1
    assert sorted(span.name for span in fleet.spans) == ["failed", "ordinary"]
    assert [heartbeat.goodbye for heartbeat in fleet.heartbeats] == [True, True]
    assert (tap.counters(), list(spool_dir.iterdir())) == ({}, [])


def test_a_newer_format_is_refused_by_name_and_left_alone(spool_dir, fleet, adopt, caplog):
    newer = spool_dir / "v2-anything"
    shutil.copytree(min(FIXTURE.iterdir()), newer)
    before = sorted(newer.iterdir())
    adopt(fleet)
    assert "spool format 2" in caplog.text
    assert (fleet.requests, sorted(newer.iterdir())) == ([], before)


def test_a_damaged_file_costs_no_other(spool_dir, fleet, adopt):
    shutil.copytree(FIXTURE, spool_dir, dirs_exist_ok=True, copy_function=shutil.copy)
    (spans,) = spool_dir.glob("*/2-*.traces")
    spans.write_bytes(spans.read_bytes()[:-1])
    spans.with_name("0-000000000099.logs").write_bytes(b"\0" * 100)
    assert adopt(fleet)
    assert ([span.name for span in fleet.spans], len(fleet.logs)) == (["failed"], 5)
    assert (tap.counters(), list(spool_dir.iterdir())) == ({"spool.damaged_files": 2}, [])
