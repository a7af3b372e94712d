import traceback

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from pydantic import ValidationError

from tensortap_collector.analyze import analyze
from tensortap_collector.analyze.grouping import Rule
from tensortap_collector.analyze.occurrences import MAX_COUNT
from tensortap_proto import attributes as names
from tests.support.batches import SECOND, START, batch, error, exception, span


def issues_in(*records, rules=(), **origin):
    return analyze(batch(*records, **origin), START, rules).issues


def failed(name="step", message="", **options):
    return span(name, status=Status(code=Status.STATUS_CODE_ERROR, message=message), **options)


def traceback_of(raised):
    try:
        raise raised
    except Exception:  # noqa: BLE001
        return traceback.format_exc()


@pytest.mark.parametrize("prefix", ["", "(Core pid=7) ERROR 01-02 03:04:05 [core.py:6] "])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_traceback_in_a_logs_text_is_the_issue_of_its_exception(prefix, newline):
    stack = traceback_of(KeyError("k"))
    text = newline.join(prefix + line for line in f"step failed\n{stack}".splitlines())
    event = exception("'k'", "KeyError", {names.EXCEPTION_STACKTRACE: stack})

    (logged,), (recorded,) = issues_in(error(text)), issues_in(span(events=[event]))

    assert (logged.id, logged.head.title) == (recorded.id, "KeyError: 'k'")
    assert logged.best.type == "KeyError"
    assert "raise raised" in logged.best.stack
    assert "place: traceback_of in test_errors.py" in logged.head.grouped_by


def test_a_logged_exception_group_is_the_issue_of_its_member():
    try:
        raise ValueError("the cache has no free blocks")
    except ValueError as member:
        text = traceback_of(ExceptionGroup("tasks failed", [member]))
    (issue,) = issues_in(error(text), error("the cache has no free blocks", at=START + SECOND))
    assert issue.head.title == "ValueError: the cache has no free blocks"


def test_a_failed_span_is_an_issue_and_a_successful_one_is_not():
    found = issues_in(
        failed("fetch", "the upstream closed the stream"),
        failed("GET /a", trace=2, attributes={names.ERROR_TYPE: "503"}),
        failed("GET /a", trace=3, attributes={names.ERROR_TYPE: "500"}),
        failed("load", trace=4),
        failed("store", trace=5),
        span(status=Status(code=Status.STATUS_CODE_OK)),
        failed(trace=6, attributes={names.ERROR_ECHO: True}),
    )
    assert [issue.head.title for issue in found] == [
        "the upstream closed the stream",
        "GET /a failed: 503",
        "GET /a failed: 500",
        "load failed",
        "store failed",
    ]


def test_a_status_does_not_split_onnx_runtimes_error_from_another_sdks():
    message = "[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : Invalid rank for input: x"
    status = {names.STATUS_CODE: "INVALID_ARGUMENT", names.STATUS_DESCRIPTION: "Invalid rank"}
    assert len(issues_in(error(message, attributes=status), error(message))) == 1


def test_a_fingerprint_replaces_the_computed_grouping_within_a_service():
    def chosen(message, fingerprint):
        return error(message, attributes={names.FINGERPRINT: fingerprint})

    same, other = issues_in(chosen("a", "db"), chosen("b", ["db"]), chosen("a", ["db", "2"]))
    assert (same.count, other.count, other.head.grouped_by) == (2, 1, "fingerprint: db, 2")
    assert issues_in(chosen("a", "db"), service="asr")[0].id != same.id


@pytest.mark.parametrize(("sent", "kind"), [("weights", "weights"), ("<b>", "error")])
def test_a_record_can_give_its_issue_a_known_kind_and_a_tensor(sent, kind):
    title = "h.3.weight differs from its replicas"
    attributes = {names.FINGERPRINT: "w", names.ISSUE_KIND: sent, names.ISSUE_TENSOR: "h.3.weight"}
    (issue,) = issues_in(error(title, attributes=attributes))
    assert (issue.head.kind, issue.head.title) == (kind, title)
    assert issue.breakdowns["tensor", "h.3.weight"] == 1


@pytest.mark.parametrize(
    ("sent", "counted"), [(500, 500), (0, 1), (-4, 1), ("many", 1), (2**62, MAX_COUNT)]
)
def test_a_folded_record_counts_as_its_repeats(sent, counted):
    assert issues_in(error(attributes={names.ERROR_COUNT: sent}))[0].count == counted


@pytest.mark.parametrize(
    ("sent", "first"), [(START - SECOND, START - SECOND), (START + SECOND, START), (-1, START)]
)
def test_a_folded_record_was_first_seen_no_later_than_its_own_time(sent, first):
    (issue,) = issues_in(error(attributes={names.ERROR_COUNT: 2, names.ERROR_FIRST_TIME: sent}))
    assert (issue.first_seen, issue.last_seen) == (first // 1000, START // 1000)


def test_the_first_rule_that_applies_groups_and_its_captures_split():
    rules = [
        Rule(fingerprint="elsewhere", service="asr", message="."),
        Rule(fingerprint="typed", type="^KeyError$", message="store"),
        Rule(fingerprint="store", message=r"store (\w+)", title="A store is failing"),
        Rule(fingerprint="late", message="store"),
    ]
    messages = ["store eu is slow", "no route to store eu", "store us is slow", "other"]
    found = issues_in(*map(error, messages), rules=rules)
    assert [(issue.count, issue.head.title, issue.head.grouped_by) for issue in found] == [
        (2, "A store is failing", "rule: store, eu"),
        (1, "A store is failing", "rule: store, us"),
        (1, "other", "message: other"),
    ]


def test_a_records_fingerprint_outranks_a_rule():
    rules = [Rule(fingerprint="all", message=".")]
    (issue,) = issues_in(error(attributes={names.FINGERPRINT: "own"}), rules=rules)
    assert issue.head.grouped_by == "fingerprint: own"


def test_a_pattern_that_would_backtrack_for_ever_ends():
    (issue,) = issues_in(error("a" * 3_000 + "!"), rules=[Rule(fingerprint="f", message="(a+)+$")])
    assert issue.head.grouped_by.startswith("message")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({}, "at least one of"),
        ({"message": "a("}, "not an RE2 pattern"),
        ({"stack": r"(a)\1"}, "not an RE2 pattern"),
        ({"mesage": "a"}, "mesage"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(fields, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Rule(fingerprint="f", **fields)


def test_a_record_that_names_a_gpu_blames_that_one():
    records = error(attributes={names.GPU_ID: "GPU-b"}), error()
    (issue,) = issues_in(*records, resource={names.GPU_ID: "GPU-a"})
    assert issue.breakdowns["gpu", "GPU-a"] == issue.breakdowns["gpu", "GPU-b"] == 1
