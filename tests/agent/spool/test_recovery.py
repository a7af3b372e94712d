import os
import tempfile
import time

import grpc
import pytest

import tensortap as tap
from tensortap._core import agent
from tensortap._delivery.settings import read_settings
from tensortap._delivery.spool import directory, files
from tensortap._delivery.spool.directory import Root
from tensortap._delivery.spool.files import Priority
from tensortap._delivery.spool.journal import Spool
from tensortap._delivery.spool.recovery import SpoolRecovery
from tensortap_proto import attributes as names
from tensortap_proto.wire import Batch
from tests.support.otlp_sink import Refusal, Sink, attributes


def _leave_behind(sink, name="left"):
    sink.refuse()
    tap.init(endpoint=sink.endpoint)
    tap.begin("op", name).end()
    assert agent.current().pipeline.persist(time.monotonic() + 20)
    assert not tap.shutdown(0.4)


def _crashes(sink):
    return [log for log in sink.logs if attributes(log).get(names.ISSUE_KIND) == "crash"]


@pytest.fixture
def default_spool(tmp_path, monkeypatch):
    """Moves every default place under `tmp_path`."""
    for name in ("home", "lasting", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.delenv("TENSORTAP_SPOOL_DIR")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(directory, "_LASTING_TEMPORARY", tmp_path / "lasting")
    monkeypatch.setattr(directory, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return Root.default().path


def test_an_exit_during_an_outage_leaves_its_records_and_goodbye_and_no_crash(
    fleet, worker, adopt, spool_dir
):
    fleet.refuse()
    process = worker(fleet, 'tap.begin("op", "span").end(); log.warning("log"); log.error("error")')
    assert process.wait(60) == 0
    fleet.accept()
    assert adopt(fleet)
    assert [log.body.string_value for log in fleet.logs] == ["error", "log"]
    assert (len(fleet.spans), [heartbeat.goodbye for heartbeat in fleet.heartbeats]) == (1, [True])
    assert list(spool_dir.iterdir()) == []


def test_running_workers_deliver_a_dead_one_once_though_its_forked_child_lives(
    fleet, sink, worker, spool_dir
):
    others = [worker(fleet, "print(flush=True); input()") for _ in range(2)]
    script = """
for number in range(20):
    tap.begin("op", str(number)).end()
    tap.flush(0.01)
from tensortap._core import agent as _agent
_agent.current().pipeline.persist(time.monotonic() + 20)
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
die()
"""
    for other in others:
        other.stdout.readline()
    sink.refuse()
    worker(sink, script).wait(60)
    fleet.wait_for(lambda: len(fleet.spans) >= 20 and _crashes(fleet))
    for other in others:
        other.communicate("\n", timeout=60)
    assert [span.name for span in fleet.spans] == [str(number) for number in range(20)]
    assert len(_crashes(fleet)) == 1


def test_a_living_process_keeps_its_spool(sink, fleet, worker, adopt):
    sink.refuse()
    process = worker(sink, 'log.error("its own"); print(flush=True); input()')
    process.stdout.readline()
    tap.init(endpoint=sink.endpoint)
    tap.logger().error("our own")
    assert adopt(fleet)
    assert fleet.requests == []
    sink.accept()
    assert tap.shutdown(20)


def test_a_short_program_delivers_what_an_earlier_one_left(sink, spool_dir):
    _leave_behind(sink)
    sink.accept()
    tap.init(endpoint=sink.endpoint)
    sink.wait_for(lambda: sink.spans)
    assert tap.shutdown(20)
    assert (len(sink.spans), list(spool_dir.iterdir())) == (1, [])


def test_the_default_spool_sends_nothing_to_another_receiver_or_tenant(
    sink, adopt, default_spool, monkeypatch
):
    monkeypatch.setenv("TENSORTAP_TOKEN", "its-own-token")
    _leave_behind(sink)
    sink.accept()
    with Sink() as other:
        assert adopt(other)
        assert other.requests == []
    for name, value in [
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-scope-orgid=another"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Basic another"),
        ("TENSORTAP_TOKEN", "another-token"),
        ("TENSORTAP_TOKEN", ""),
    ]:
        with monkeypatch.context() as changed:
            changed.setenv(name, value)
            assert adopt(sink)
    assert sink.spans == []
    assert adopt(sink)
    assert (len(sink.spans), default_spool.stat().st_mode & 0o777) == (1, 0o700)


def test_a_new_token_in_the_same_file_finds_the_old_data(
    sink, adopt, default_spool, tmp_path, monkeypatch
):
    (tmp_path / "token").write_text("expired")
    monkeypatch.setenv("TENSORTAP_TOKEN_FILE", str(tmp_path / "token"))
    _leave_behind(sink)
    sink.accept()
    (tmp_path / "token").write_text("new")
    assert adopt(sink)
    assert (len(sink.spans), sink.requests[-1].headers["authorization"]) == (1, "Bearer new")


def test_the_default_spool_is_the_first_usable_place(default_spool, tmp_path, monkeypatch):
    name = f"tensortap-spool-{os.geteuid()}"
    assert default_spool == tmp_path / "home/.local/state/tensortap/spool"
    for variable, value, expected in [
        ("XDG_STATE_HOME", tmp_path / "state", tmp_path / "state/tensortap/spool"),
        ("XDG_STATE_HOME", "relative", default_spool),
        ("XDG_STATE_HOME", os.devnull, tmp_path / "lasting" / name),
        ("HOME", tmp_path / "missing", tmp_path / "lasting" / name),
    ]:
        with monkeypatch.context() as changed:
            changed.setenv(variable, str(value))
            assert Root.default().path == expected
    (tmp_path / "mounts").write_text(f"disk / ext4 rw\nnas:/ {tmp_path.resolve()}/home nfs4 rw\n")
    assert Root.default().path == tmp_path / "lasting" / name
    (tmp_path / "mounts").unlink()
    monkeypatch.setattr(os, "access", lambda path, mode: path.name == "temporary")  # read-only
    assert Root.default().path == tmp_path / "temporary" / name
    assert not any((tmp_path / "home").iterdir())


def test_a_spool_in_the_temporary_directory_is_delivered_whatever_the_token(
    sink, adopt, default_spool, monkeypatch
):
    earlier = Root.default().fallbacks[-1]
    with monkeypatch.context() as changed:  # Names there say nothing of a token.
        changed.setenv("TENSORTAP_SPOOL_DIR", str(earlier))
        _leave_behind(sink)
    sink.accept()
    monkeypatch.setenv("TENSORTAP_TOKEN", "a-token")
    earlier.chmod(0o777)
    assert adopt(sink)
    assert sink.spans == []
    earlier.chmod(0o700)
    assert adopt(sink)
    assert (len(sink.spans), list(earlier.iterdir())) == (1, [])


def test_a_default_spool_that_others_can_write_to_is_not_used(sink, default_spool, caplog):
    places = [default_spool, *Root.default().fallbacks]
    for place in places:
        place.mkdir(parents=True)
        place.chmod(0o777)
    _leave_behind(sink)
    assert not any(any(place.iterdir()) for place in places)
    assert "not this user's alone" in caplog.text
    assert tap.counters()["spans.undelivered"] == 1


def test_a_dead_process_batch_that_always_fails_holds_up_no_other(sink):
    sink.refuse()
    tap.init(endpoint=sink.endpoint)
    for name in ("poison", "a", "b"):
        tap.begin("op", name).end()
        assert agent.current().pipeline.persist(time.monotonic() + 20)
    assert not tap.shutdown(0.4)
    sink.accept()
    failure = Refusal(grpc.StatusCode.UNAVAILABLE, 503, ())
    sink.judge = lambda request: failure if b"poison" in request.payload else None
    recovery = SpoolRecovery.of(read_settings(endpoint=sink.endpoint))
    assert not any(recovery.sweep() for _ in range(30))
    assert sorted(span.name for span in sink.spans) == ["a", "b"]


def _dead(spool_dir, *priorities, durable=False):
    spool = Spool(Root(spool_dir), "0" * 12, durable=durable)
    for priority in priorities:
        spool.write(Batch(b"", 3), priority, "logs")
    spool.close()
    return spool.directory.path


def test_a_crash_loop_in_an_outage_is_bounded_with_errors_kept(sink, adopt, spool_dir, monkeypatch):
    monkeypatch.setenv("TENSORTAP_SPOOL_BYTES", str(20 * 4096))
    relay = _dead(spool_dir, Priority.BULK, durable=True)
    dead = [_dead(spool_dir, Priority.ERRORS, Priority.BULK) for _ in range(15)]
    sink.refuse()
    while not tap.counters():
        assert not adopt(sink, 0.5)
    left = [[file.priority for file in files.listed(path)] for path in dead]
    assert left == [[Priority.ERRORS]] * 10 + [[Priority.ERRORS, Priority.BULK]] * 5
    assert (len(files.listed(relay)), tap.counters()) == (1, {"adopted.spool_full": 30})


def test_what_no_one_delivers_goes_after_a_week_unless_it_was_acknowledged(
    sink, adopt, default_spool
):
    old, recent = _dead(default_spool, Priority.ERRORS), _dead(default_spool, Priority.BULK)
    relay = _dead(default_spool, Priority.BULK, durable=True)
    for path in (old, relay):
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    assert adopt(sink)
    assert sorted(default_spool.iterdir()) == [recent, relay]
    assert tap.counters() == {"adopted.expired": 3}
