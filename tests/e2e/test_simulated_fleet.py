"""Two hundred simulated workers against a real collector: exactly the planted issues, or none."""

from dataclasses import dataclass

import pytest

from tests.support.collector import WITH_SLOW, running_collector
from tests.support.simulated_events import FAULTS, begin_ordinary_changes, plant_faults
from tests.support.simulated_fleet import SimulatedFleet

SIZE = 200
# Long enough for a silent worker to be missed, and for several windows of every other one.
SETTLING_ROUNDS = 7
MOST_ROUNDS = 60


@dataclass
class Outcome:
    healthy_issues: list
    workers: list
    planted: dict  # by the fault's name
    issues: list
    sent: dict
    stored: dict


@pytest.fixture(scope="module")
def outcome():
    """One fleet lives through ordinary changes, and then through every fault."""
    with (
        running_collector(config="heartbeat_seconds = 1", env=WITH_SLOW) as collector,
        SimulatedFleet(collector.grpc, size=SIZE, seed=5) as fleet,
    ):
        fleet.round()
        begin_ordinary_changes(fleet)
        fleet.run(rounds=SETTLING_ROUNDS, traffic=False)
        healthy = collector.api("issues")["issues"]
        workers = collector.api("workers", limit=1000)["workers"]

        planted = plant_faults(fleet)
        for _ in range(MOST_ROUNDS):
            fleet.round(traffic=False)
            if len(collector.api("issues")["issues"]) >= len(planted):
                break
        fleet.run(rounds=2, traffic=False)  # in which nothing may be reported again
        issues = [collector.api(f"issues/{i['id']}") for i in collector.api("issues")["issues"]]
        stored = collector.api("status")["stored"]
    by_name = {fault.__name__: each for fault, each in zip(FAULTS, planted, strict=True)}
    return Outcome(healthy, workers, by_name, issues, fleet.sent, stored)


def culprits(issue):
    return {entry["value"] for entry in issue["breakdowns"]["worker"]["values"]}


def test_varied_traffic_rollouts_updates_and_goodbyes_raise_nothing(outcome):
    assert outcome.healthy_issues == []


def test_every_worker_is_listed_and_those_that_said_goodbye_have_left(outcome):
    states = sorted(worker["state"] for worker in outcome.workers)
    assert states == ["left"] * 2 + ["live"] * (SIZE - 2)


def test_there_are_as_many_issues_as_faults(outcome):
    assert len(outcome.issues) == len(FAULTS), [issue["title"] for issue in outcome.issues]


@pytest.mark.parametrize("fault", [fault.__name__ for fault in FAULTS])
def test_a_fault_is_one_issue_with_its_exact_count_and_culprits(outcome, fault):
    planted = outcome.planted[fault]
    (issue,) = (
        issue
        for issue in outcome.issues
        if planted.title in issue["title"]
        and (issue["kind"], issue["service"]) == (planted.kind, planted.workers[0].service)
    )
    assert (issue["count"], issue["workers"]) == (planted.count, len(planted.workers))
    assert culprits(issue) == {worker.id for worker in planted.workers}
    assert planted.blames in (issue["blame"] or "")


def test_nothing_that_was_acknowledged_is_missing(outcome):
    # Five vanished workers, two flipped bits, five wrong canaries, garbage, a diverging layer
    # and a slow replica.
    found_by_the_collector = 15
    assert outcome.stored["spans"] == outcome.sent["spans"]
    assert outcome.stored["logs"] == outcome.sent["logs"] + found_by_the_collector
