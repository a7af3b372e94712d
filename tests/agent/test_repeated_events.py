"""Once its name and attributes have been encoded twice, an event encodes itself."""

import tensortap as tap
from tensortap import testing


def request(**attributes):
    with tap.event("session", "root", **attributes), tap.event("op", "child", layer=1):
        pass


def test_later_events_arrive_as_the_first_did_each_with_ids_of_its_own():
    with testing.record(batch_size=100) as seen:
        request(batch=8)
        request(batch=8)
        assert tap.flush()
        for number in range(600):
            request(batch=8 if number % 7 else -number)
    roots = {span.span_id: span for span in seen.spans if span.name == "root"}
    children = [span for span in seen.spans if span.name == "child"]
    assert len(roots) == len({root.trace_id for root in roots.values()}) == 602
    assert len({child.span_id for child in children} - roots.keys()) == 602
    assert sum(root.attributes["batch"] == 8 for root in roots.values()) == 516
    for child in children:
        root = roots[child.parent_id]
        assert (child.trace_id, child.attributes) == (root.trace_id, children[0].attributes)
        assert root.parent_id is None
        assert root.start_ns <= child.start_ns <= child.end_ns <= root.end_ns


def test_a_later_agent_applies_its_own_limits(monkeypatch):
    for limit in (6, 3):
        monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", str(limit))
        with testing.record() as seen:
            for _ in range(3):
                request(model="abcdefgh")
                assert tap.flush()
        models = [span.attributes["model"] for span in seen.spans if span.name == "root"]
        assert models == ["abcdefgh"[:limit]] * 3
