import logging
import random
import string
import threading
from collections import Counter

import pytest
from opentelemetry import trace

import tensortap as tap
from tensortap import testing
from tensortap._core import error_reporter
from tensortap_proto import attributes as names
from tests.support.collector import running_collector
from tests.support.otlp_sink import attributes

log = tap.logger("storm")
MANY = 4000


def logged(n):
    log.error("request %d failed after %d ms", 10_000 + n, n, request_id=n)


def logged_by_logging(n):
    logging.getLogger("storm").error("queue is full", extra={"request_id": n})


def captured(n):
    try:
        raise ValueError(f"bad token {n:x}")
    except ValueError:
        tap.capture_exception(request_id=n)


def reported(n):
    tap.Status("NO_KERNEL", "no kernel", operator="Gelu").report(request_id=n)


def in_every_form(n):
    try:
        with tap.event("session", "outer", request_id=n):
            try:
                with tap.event("op", "inner"):
                    raise KeyError(n)
            except KeyError as error:
                log.error("lookup failed")
                raise RuntimeError("wrapped") from error
    except RuntimeError:
        tap.capture_exception()


@pytest.fixture(autouse=True)
def _quiet_logging(monkeypatch):
    monkeypatch.setattr(logging.getLogger("storm"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("storm"), "handlers", [logging.NullHandler()])


def begin_storm():
    for _ in range(2 * error_reporter.BURST):
        log.error("noise")


def totals(errors, key=lambda error: error.message):
    found = Counter()
    for error in errors:
        found[key(error)] += error.count
    return found


@pytest.mark.parametrize("fail", [logged, logged_by_logging, captured, reported, in_every_form])
def test_a_storm_becomes_few_records_whose_counts_are_exact(fail):
    with testing.record() as telemetry:
        for n in range(MANY):
            fail(n)
        assert tap.flush(20)
    errors = telemetry.errors
    assert sum(error.count for error in errors) == MANY
    assert len(errors) < MANY / 3
    assert len(telemetry.spans) + len(telemetry.logs) < MANY
    assert len({(error.type, error.code, bool(error.stacktrace)) for error in errors}) == 1

    folds = [error for error in errors if error.count > 1]
    assert all(0 < len(fold.request_ids) <= fold.count for fold in folds)
    assert all(fold.attributes[names.ERROR_FIRST_TIME] < fold.time_ns for fold in folds)
    named = [one for error in errors for one in error.request_ids]
    assert len(named) == len(set(named)) > len(errors)


def test_events_with_only_an_error_status_are_folded_and_their_parents_not_counted():
    with testing.record() as telemetry:
        for _ in range(MANY):
            with tap.event("session", "outer") as outer:
                with tap.event("op", "inner") as inner:
                    inner.set_status(trace.StatusCode.ERROR, "refused")
                outer.set_status(trace.StatusCode.ERROR, "child failed")
    spans = telemetry.spans
    inner = [span for span in spans if span.name == "inner"]
    assert sum(span.attributes.get(names.ERROR_COUNT, 1) for span in inner) == MANY
    assert len(spans) < MANY / 2
    assert {s.span_id for s in spans if s.name == "outer"} == {s.parent_id for s in inner} - {None}


def test_occasional_errors_are_never_folded():
    with testing.record() as telemetry:
        for n in range(100):
            captured(n)
    assert [error.request_id for error in telemetry.errors] == [str(n) for n in range(100)]
    assert not tap.counters()


def test_causes_stay_apart_in_a_storm_even_when_only_a_code_differs():
    with testing.record() as telemetry:
        begin_storm()
        for n in range(3000):
            log.error("request %d: CUDA error %d", 10_000 + n, (700, 719, 2)[n % 3])
            log.error("same words", fingerprint=["mine", "ab"[n % 2]])
    by_end = totals(telemetry.errors, lambda error: error.message.split()[-1])
    assert (by_end["700"], by_end["719"], by_end["2"]) == (1000, 1000, 1000)
    chosen = totals(telemetry.errors, lambda error: error.attributes.get(names.FINGERPRINT))
    assert chosen["mine", "a"] == chosen["mine", "b"] == 1500


@pytest.mark.parametrize("in_group", [True, False])
def test_causes_stay_apart_in_a_storm_inside_one_wrapper(in_group):
    with testing.record() as telemetry:
        begin_storm()
        for n in range(300):
            cause = ValueError(("no free block", "no such adapter")[n % 2])
            wrapper = ExceptionGroup("failed", [cause]) if in_group else RuntimeError("failed")
            wrapper.__cause__ = None if in_group else cause
            tap.capture_exception(wrapper)
    wrapped = [error for error in telemetry.errors if error.stacktrace]
    assert totals(wrapped, lambda error: "adapter" in error.stacktrace) == {True: 150, False: 150}


def test_a_group_is_reported_by_its_members_that_have_not_been():
    counted, other = ValueError("no free block"), ValueError("no such adapter")
    with testing.record() as telemetry:
        tap.capture_exception(counted)
        tap.capture_exception(ExceptionGroup("failed", [counted, other]))
    stack = telemetry.errors[1].stacktrace
    assert "no such adapter" in stack
    assert "no free block" not in stack


def test_a_new_error_in_a_storm_keeps_its_trace_and_stack():
    with testing.record() as telemetry:
        begin_storm()
        with pytest.raises(OSError, match="disk"), tap.event("op", "save", request_id="r1"):
            raise OSError("disk")
    (error,) = (error for error in telemetry.errors if error.type == "OSError")
    assert (error.request_id, error.trace_id) == ("r1", telemetry.span("save").trace_id)
    assert "raise OSError" in error.stacktrace


def test_endless_different_messages_are_counted_in_an_issue_of_their_own():
    letters = random.Random(1)
    with testing.record() as telemetry:
        for _ in range(2 * MANY):
            log.error("no key %s", "".join(letters.choices(string.ascii_uppercase, k=200)))
        assert tap.flush(20)
    errors = telemetry.errors
    assert sum(error.count for error in errors) == 2 * MANY
    mixed = [error for error in errors if error.count > 1]
    assert sum(error.count for error in mixed) > MANY / 2
    assert {error.attributes[names.FINGERPRINT][0] for error in mixed} == {"storm"}


def test_threads_in_a_storm_lose_no_count():
    def work():
        for n in range(MANY):
            logged(n)
            if n % 1000 == 0:
                tap.flush()

    with testing.record() as telemetry:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sum(error.count for error in telemetry.errors) == 4 * MANY


def received(sink):
    return sum(attributes(record).get(names.ERROR_COUNT, 1) for record in sink.logs)


def test_counts_arrive_without_a_flush(agent):
    begin_storm()
    agent.wait_for(lambda: received(agent) == 2 * error_reporter.BURST)


def test_a_storm_of_large_errors_in_an_outage_loses_no_count(agent):
    agent.refuse()
    for n in range(MANY):
        log.error("request %d failed: %s", n, "x" * 20_000)
        if n % 100 == 0:
            tap.flush(0.005)
    agent.accept()
    assert tap.flush(20)
    assert received(agent) == MANY


def test_the_console_still_shows_every_error(capsys):
    tap.logs.configure("storm", sinks=["collector", "console"])
    with testing.record() as telemetry:
        begin_storm()
    assert capsys.readouterr().err.count("noise") == 2 * error_reporter.BURST
    assert totals(telemetry.errors) == {"noise": 2 * error_reporter.BURST}


def test_every_way_to_report_takes_a_fingerprint():
    with testing.record() as telemetry:
        log.error("a", fingerprint="log")
        log.bind(fingerprint="bound").error("b")
        tap.capture_exception(ValueError("c"), fingerprint=["two", "parts"])
        tap.Status("CODE").report(fingerprint="status")
        with pytest.raises(KeyError), tap.event("op", "e", fingerprint="event"):
            raise KeyError
    found = [error.attributes[names.FINGERPRINT] for error in telemetry.errors]
    assert found == ["log", "bound", ("two", "parts"), "status", "event"]


def test_a_collector_counts_a_storm_exactly_with_one_issue_for_each_cause():
    with running_collector() as collector:
        tap.init(service="llm", endpoint=collector.grpc)
        for n in range(MANY):
            logged(n)
            in_every_form(n)
            with tap.event("op", "admit") as event:
                event.set_status(trace.StatusCode.ERROR, "refused")
        assert tap.shutdown(20)
        issues = collector.api("issues")["issues"]
    assert [issue["count"] for issue in issues] == [MANY] * 3
