import random

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tensortap_collector.analyze import spans
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import START, exception, span

OK, ERROR = Status.STATUS_CODE_OK, Status.STATUS_CODE_ERROR


def timed(name, start, end, parent=None):
    made = span(name, at=START + end, parent=parent)
    made.start_time_unix_nano = START + start
    return made


def tree(*made):
    return spans.in_tree_order(spans.node_of(one, Worker(service="llm"), 0) for one in made)


@pytest.mark.parametrize(
    ("code", "attributes", "has_failed"),
    [
        (OK, {}, False),
        (OK, {names.EXCEPTION_ESCAPED: True}, True),
        (0, {}, True),
        (0, {names.LOG_SEVERITY: "WARNING"}, False),
        (ERROR, {}, True),
        (ERROR, {names.LOG_SEVERITY: "WARNING"}, True),
    ],
)
def test_an_exception_fails_a_span_unless_it_was_handled(code, attributes, has_failed):
    made = span(status=Status(code=code), events=[exception(attributes=attributes)])
    assert bool(spans.failure_of(made)) == has_failed


def test_own_time_is_when_no_child_ran_however_they_overlap():
    rng = random.Random(1)
    for _ in range(200):
        root = timed("root", 10, 40)
        times = [sorted((rng.randrange(50), rng.randrange(50))) for _ in range(rng.randrange(5))]
        idle = set(range(10, 40)).difference(*(range(*pair) for pair in times))
        assert tree(root, *(timed("child", *pair, root) for pair in times))[0].own == len(idle)


def test_the_outlier_is_the_deepest_span_that_explains_the_delay():
    made = [root := timed("root", 0, 10_000)]
    for n in range(10):
        late = 500 if n == 6 else 0
        step = timed("step", n * 1000, n * 1000 + 30 + late, root)
        made += step, timed("attention", n * 1000, n * 1000 + 20 + late, step)
    found = spans.timing(tree(*made))
    assert found.outlier.longest is found.slowest
    assert (found.slowest.name, found.slowest.duration) == ("attention", 520)


def test_steps_that_merely_vary_have_no_outlier():
    rng = random.Random(2)
    root = timed("root", 0, 100_000)
    steps = [timed("step", n * 100, n * 100 + rng.randrange(5, 100), root) for n in range(1000)]
    steps += [timed("tiny", n, n + (50 if n == 3 else 1), root) for n in range(9)]
    assert spans.timing(tree(root, *steps)).outlier is None
