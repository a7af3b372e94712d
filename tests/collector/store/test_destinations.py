"""When a destination counts as down."""

import pytest

from tensortap_collector.store.destinations import merge_destinations


def row(signal="traces", *, taken=None, failures=None, since=10, last=20, objection=""):
    health = [taken, failures, since, last, b"why", objection.encode()]
    return [b"d", signal.encode(), [0] * 5, health, []]


@pytest.mark.parametrize(
    ("rows", "since"),
    [
        ([row(failures=2)], None),
        ([row(failures=3)], 10),
        ([row(failures=2), row(failures=1, since=7)], 7),
        ([row(failures=1, objection="CONTENT")], None),
        ([row(failures=1, objection="CREDENTIALS")], 10),
        ([row(failures=1, objection="CREDENTIALS"), row(taken=30)], None),
        ([row(failures=5), row(taken=15)], 15),
        ([row("logs", failures=9, objection="SIGNAL")], 10),
        ([row("logs", failures=9, objection="SIGNAL"), row(taken=5)], None),
        ([row("logs", failures=9, objection="SIGNAL", taken=5), row(taken=5)], 10),
    ],
)
def test_a_destination_is_down_while_it_keeps_failing(rows, since):
    (found,) = merge_destinations(rows)
    assert (found.down and found.down.since // 1000) == since
