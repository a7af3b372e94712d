"""What other SDKs say by OpenTelemetry's newer conventions."""

import pytest

from tensortap_proto import attributes as names
from tests.support.batches import batch, exception, facts_of, log, span

RAISED = {names.EXCEPTION_TYPE: "TimeoutError", names.EXCEPTION_MESSAGE: "no answer"}


def titles(record, **origin):
    return [issue.head.title for issue in facts_of(batch(record, **origin)).issues]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (log("", severity=13, attributes=RAISED), ["TimeoutError: no answer"]),
        (log("", severity=0, attributes=RAISED), ["TimeoutError: no answer"]),
        (log("refused", severity=13, event_name="http.client.request.exception"), ["refused"]),
        (log("refused", severity=14, attributes={names.EVENT_NAME: "exception"}), ["refused"]),
        (log("", severity=17, event_name="model.load.failed"), ["model.load.failed"]),
        (log("", severity=5, event_name="exception", attributes=RAISED), []),
        (log("no exception was raised", severity=13, event_name="exception.budget"), []),
    ],
)
def test_an_exception_counts_from_a_warning_up_and_an_event_is_known_by_its_name(record, expected):
    assert titles(record) == expected


def test_what_our_agent_sends_as_a_warning_is_no_issue():
    mistake = log("bad request", severity=13, attributes=RAISED)
    assert titles(mistake, resource={"telemetry.sdk.name": "tensortap"}) == []


@pytest.mark.parametrize("others", [[], ["t5"], [None], ["t5", None]])
@pytest.mark.parametrize("own", [{}, {names.MODEL_NAME: "ours"}])
def test_the_requested_model_labels_events_errors_and_requests(others, own):
    asked = {names.REQUESTED_MODEL: "llama", "gen_ai.request.id": "r1"}
    facts = facts_of(
        batch(
            span("chat", attributes=asked | own, events=[exception()]),
            *(span("other", attributes=m and {names.REQUESTED_MODEL: m}) for m in others),
        )
    )
    model = own.get(names.MODEL_NAME, "llama")
    labelled = {(series.name, series.model) for series in facts.rows}
    assert labelled == {("chat", model), *(("other", other or "") for other in others)}
    assert facts.issues[0].findings[0].model == model
    assert "llama" in {part.model for parts in facts.requests.values() for part in parts}
