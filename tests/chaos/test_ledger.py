from collections import Counter
from types import SimpleNamespace

from tests.chaos.ledger import Ledger, Tally, tally_occurrences, tally_records


def worker(*, at_risk=range(0), errors_at_risk=False):
    return SimpleNamespace(
        name="w", made=10, failed=[2, 8], at_risk=at_risk, errors_at_risk=errors_at_risk
    )


def arrived(*numbers):
    return Counter(("w", number) for number in numbers)


def test_a_repeat_does_not_hide_a_loss():
    tally = tally_records([worker()], arrived(0, *range(9)), 10, kind="spans")

    assert (tally.lost, tally.unexcused, tally.twice) == (1, 1, 1)


def test_a_second_export_is_not_a_second_count():
    tally = tally_records([worker()], arrived(0, *range(10)), 10, kind="spans")

    assert tally == Tally(made=10, lost=0, twice=0, unexcused=0, exported_again=1)


def test_what_redis_forgot_after_its_export_is_lost():
    tally = tally_records([worker()], arrived(*range(10)), 7, kind="spans")

    assert (tally.lost, tally.unexcused) == (3, 3)


def test_a_killed_worker_is_excused_its_last_records_but_no_error():
    workers = [worker(at_risk=range(6, 10))]

    assert tally_records(workers, arrived(*range(6)), 6, kind="spans").unexcused == 0
    assert tally_records(workers, arrived(*range(5)), 5, kind="spans").unexcused == 1
    assert tally_records(workers, arrived(*range(6)), 6, kind="logs").unexcused == 1
    assert tally_occurrences(workers, 1).unexcused == 1


def test_a_failover_is_excused_only_the_errors_of_its_window():
    workers = [worker(at_risk=range(6, 10), errors_at_risk=True)]

    assert [tally_occurrences(workers, n).unexcused for n in (2, 1, 0)] == [0, 0, 1]


def test_each_broken_promise_is_named():
    ledger = Ledger(
        spans=Tally(made=10, lost=4, twice=0, unexcused=1),
        logs=Tally(made=10, lost=4, twice=0, unexcused=0),
        occurrences=tally_occurrences([worker()], 3),
        crashes=2,
        backlog=5,
        repeated_batches=0,
    )

    assert ledger.breaches(crashes=1) == [
        "1 of 10 spans were lost",
        "1 occurrences were counted twice",
        "2 crashes were reported, not 1",
        "5 records still wait for export",
    ]
