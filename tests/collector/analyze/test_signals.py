import contextlib
import itertools

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tensortap_collector.analyze import analyze
from tensortap_collector.analyze.occurrences import MAX_ISSUES_PER_BATCH
from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_proto import attributes as names
from tests.support.batches import (
    SECOND,
    START,
    anomaly,
    batch,
    error,
    exception,
    facts_of,
    log,
    span,
    tensor,
    window,
)

ECHO = {names.ERROR_ECHO: True}


def issues_in(*records, **origin):
    return facts_of(batch(*records, **origin)).issues


def test_only_error_and_fatal_logs_are_issues():
    found = issues_in(
        log("a", severity=16),
        log("b", severity=17),
        log("c", severity=21),
        log("d", severity=0, severity_text="Error"),
        log("e", severity=0),
    )
    assert [issue.head.title for issue in found] == ["b", "c", "d"]


def test_a_logged_exception_is_grouped_by_the_exception_and_keeps_the_text():
    raised = {names.EXCEPTION_TYPE: "KeyError", names.EXCEPTION_MESSAGE: "'x'\nmore"}
    (issue,) = issues_in(
        error("in decode", attributes=raised),
        error("in prefill", attributes=raised, at=START + SECOND),
    )
    assert (issue.head.title, issue.count, issue.best.context) == ("KeyError: 'x'", 2, "in decode")


def test_echoes_are_not_counted():
    assert not issues_in(error(attributes=ECHO))
    assert not issues_in(
        span(events=[exception(attributes=ECHO)]),
        span(events=[exception()], attributes=ECHO),
        anomaly("h.3", attributes=ECHO),
    )


def test_an_exception_through_nested_spans_of_the_stock_sdk_counts_once():
    exporter = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    enter = provider.get_tracer("test").start_as_current_span
    with (
        contextlib.suppress(ValueError),
        enter("request", attributes={names.REQUEST_ID: "r7"}),
        enter("quiet", record_exception=False),
        enter("generate"),
        enter("decode"),
    ):
        raise ValueError("bad token 5")
    data = encode_spans(exporter.get_finished_spans()).SerializeToString()

    (issue,) = facts_of(Batch.decode(Signal.TRACES, data)).issues

    assert (issue.count, issue.head.title) == (1, "ValueError: bad token 5")
    assert (issue.best.context, issue.best.request_ids) == ("decode", ["r7"])
    assert "raise ValueError" in issue.best.stack


def test_the_same_exception_in_siblings_or_other_traces_counts_each_time():
    root = span(events=[exception()])
    children = [span(parent=root, events=[exception()]) for _ in range(2)]
    (issue,) = issues_in(*children, root, span(trace=2, events=[exception()]))
    assert issue.count == 3


def test_spans_that_are_each_others_parents_still_count():
    first = span(events=[exception()])
    second = span(parent=first, events=[exception()])
    first.parent_span_id = second.span_id
    assert [issue.count for issue in issues_in(first, second)] == [1]


def test_a_blocks_anomalies_are_one_issue_named_after_the_deepest_in_any_order():
    spans = [
        anomaly("h.3", kind="explosion", at=START - SECOND),
        anomaly("h.3.mlp.c_fc"),
        anomaly("h.3.mlp.c_proj", kind="inf"),
    ]
    found = [issues_in(*order) for order in itertools.permutations(spans)]
    ((title, count),) = {(issue.head.title, issue.count) for (issue,) in found}
    assert "h.3.mlp.c_" in title
    assert count == 3


@pytest.mark.parametrize(
    ("block", "noticed", "cause"),
    [
        ("transformer.h.0", "transformer.h.0", "transformer.wte"),
        ("blocks.0", "blocks.0", "the input of stem"),
        ("layers.3", "layers.3[1].weights", "embed"),
        ("layers.3", "layers.3[1]", "layers.3.mlp"),
        ("output", "output", "lm_head"),
        ("output", "output.logits", "lm_head"),
        ("output", "output[0]", "output_proj"),
    ],
)
def test_a_cause_outranks_the_block_where_it_showed_first(block, noticed, cause):
    (issue,) = issues_in(
        anomaly(noticed, block=block, at=START - SECOND), anomaly(cause, block=block)
    )
    assert issue.head.title == f"nan in {cause}"


@pytest.mark.parametrize(
    ("earlier", "exact"),
    [
        ("the input of h.3.attn.out_proj", "h.3.attn.v_proj"),
        ("h.3.attn", "the input of h.3.attn.q_proj"),
    ],
)
def test_a_bad_input_ranks_below_its_siblings_and_above_its_parent(earlier, exact):
    (issue,) = issues_in(
        anomaly(earlier, block="h.3", at=START - SECOND), anomaly(exact, block="h.3")
    )
    assert issue.head.title == f"nan in {exact}"


def test_a_summary_is_no_issue_whatever_its_counts():
    assert not issues_in(window(tensor("h.0", nan=5)))


def test_a_worker_without_an_instance_id_is_named_by_host_and_process():
    resource = {names.HOST_NAME: "gpu-17", names.PROCESS_PID: 42}
    (worker,) = facts_of(batch(span(), worker="", resource=resource)).workers
    assert worker.id == "gpu-17:42"


def test_missing_and_far_future_times_become_the_time_of_arrival():
    (issue,) = analyze(batch(error(at=0), error(at=2**64 - 1)), START).issues
    assert issue.first_seen == issue.last_seen == START // 1000


def test_a_long_stack_keeps_its_cause():
    stack = "Traceback\n" + "  frame\n" * 50_000 + "KeyError: the cause"
    (issue,) = issues_in(error(attributes={names.EXCEPTION_STACKTRACE: stack}))
    assert len(issue.best.stack) == 16_000
    assert issue.best.stack.endswith("the cause")


def test_a_flood_of_distinct_errors_overflows_visibly_and_is_all_counted():
    words = itertools.islice(itertools.product("ghijklmnopqrstuv", repeat=3), 2_100)
    found = issues_in(*(error("z" + "".join(word)) for word in words))
    assert len(found) == MAX_ISSUES_PER_BATCH + 1
    assert (found[-1].head.title, found[-1].count) == ("Too many distinct errors in one batch", 100)


def test_metrics_count_their_data_points():
    request = Signal.METRICS.request_type()
    metrics = request.resource_metrics.add().scope_metrics.add().metrics
    metrics.add(gauge={"data_points": [{}, {}]})
    metrics.add(histogram={"data_points": [{}]})
    metrics.add(name="empty")
    assert facts_of(Batch.decode(Signal.METRICS, request.SerializeToString())).items == 3
