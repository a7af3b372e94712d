"""The short form of the fault suite. `python -m tests.chaos` is the long one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.faults import FAULTS, worker_killed
from tests.chaos.processes import interrupted
from tests.chaos.rig import SHORT, run

SEED = 1


@pytest.fixture(scope="module")
def runs(request):
    """Starts every selected run, since they mostly wait."""
    selected = [
        (item.callspec.params["fault"], item.callspec.params["agent"])
        for item in request.session.items
        if getattr(item, "module", None) is request.module
    ]
    interrupted.clear()
    with ThreadPoolExecutor(6) as pool:
        yield {
            (fault, agent): pool.submit(run, fault, agent=agent, timings=SHORT, seed=SEED)
            for fault, agent in selected
        }
        interrupted.set()
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("agent", ["tensortap"])
@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_acknowledged_is_lost_and_nothing_counts_twice(runs, fault, agent):
    result = runs[fault, agent].result()

    assert result.breaches == []
    assert result.ledger.occurrences.made > 0


@pytest.mark.parametrize(("fault", "agent"), [(worker_killed, "stock")])
def test_the_suite_sees_what_the_stock_sdk_loses(runs, fault, agent):
    result = runs[fault, agent].result()

    assert result.ledger.spans.lost > 0
    assert result.ledger.occurrences.unexcused > 0
    assert result.breaches
