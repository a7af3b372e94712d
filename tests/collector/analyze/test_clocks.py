import random

import pytest

from tensortap_collector.analyze import analyze
from tensortap_collector.analyze.clocks import Clocks
from tests.support.batches import SECOND, START, batch, error, exception, span

DAY = 86_400


def placed(sent, make=lambda at: error(at=at)):
    """When each error is taken to have happened. All are seconds from START: (made, arrived)."""
    clocks, found = Clocks(), []
    for made, arrived in sent:
        facts = analyze(batch(make(START + int(made * SECOND))), START + int(arrived * SECOND))
        (issue,) = clocks.corrected(facts).issues
        found.append((issue.last_seen - START // 1000) / 1e6)
    return found


@pytest.mark.parametrize(
    "make", [lambda at: error(at=at), lambda at: span(at=at, events=[exception()])]
)
@pytest.mark.parametrize("skew", [-400 * DAY, -DAY, -45, 0, 45, 1800, DAY])
@pytest.mark.parametrize("pause", [15, 3600])
def test_a_wrong_clock_is_corrected_from_its_second_batch_on(make, skew, pause):
    chance = random.Random(1)
    times = [n * pause for n in range(20)]
    found = placed([(time + skew, time + chance.uniform(0, 5)) for time in times], make)
    assert found[1:] == pytest.approx(times[1:], abs=5)


@pytest.mark.parametrize(("made_every", "sent_every"), [(1, 0.01), (5, 1), (0, 0.5), (0.001, 0.1)])
def test_a_backlog_keeps_its_own_times(made_every, sent_every):
    sent = [(n * made_every, DAY + n * sent_every) for n in range(50)]
    assert placed(sent) == pytest.approx([made for made, _ in sent])


def test_a_late_batch_from_a_clock_that_is_ahead_is_not_taken_for_new():
    assert placed([(1800, 0), (1801, 30)]) == [0, 1]
