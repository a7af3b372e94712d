"""The output detector, on the tallies that agents make of seeded answers."""

import math
import random

import numpy as np
import pytest

from tensortap._core.answers import Answer
from tensortap_collector.analyze.outputs import OutputHealth, _fisher, plainly_worse
from tensortap_collector.analyze.peers import Replica
from tensortap_collector.fleet.outputs import culprits
from tensortap_proto.fleet_pb2 import AnswerCounts, Model, Outputs
from tensortap_proto.stored_pb2 import Worker
from tests.support.answers import AND_AND, garbage, loop, prose, replica


@pytest.fixture
def chance():
    return random.Random(1)


def blamed(*fleet):
    return {one.members[0].worker.id: one.evidence for one in culprits(fleet)}


def mixed(chance, share, bad, count=100, **asked):
    makers = (bad if chance.random() < share else prose for _ in range(count))
    return [Answer(make(chance), **asked) for make in makers]


def and_and(_):
    return AND_AND


@pytest.mark.parametrize("bad", [and_and, garbage])
def test_a_lone_replica_is_named_once_enough_of_its_answers_are_broken(chance, bad):
    assert not blamed(replica("a", mixed(chance, 1, bad, 15)))
    assert "16 of 16" in blamed(replica("a", mixed(chance, 1, bad, 16)))["a"]
    assert not blamed(replica("a", mixed(chance, 0.5, bad, 60)))


@pytest.mark.parametrize(("bad", "share"), [(and_and, 0.4), (garbage, 0.2), (loop, 0.4)])
def test_a_rate_stands_out_from_peers_and_from_the_past(chance, bad, share):
    sound = mixed(chance, 0.02, loop, 200, temperature=1)
    damaged = mixed(chance, share, bad, temperature=1)
    peers = [replica(name, sound) for name in "bc"]
    assert list(blamed(replica("a", damaged), *peers)) == ["a"]
    assert "earlier ones" in blamed(replica("a", sound + damaged[:64]))["a"]
    assert not blamed(replica("a", damaged, version="2"), *peers)  # That is for `rollouts`.
    versions = (OutputHealth.of([replica("a", one).model.outputs]) for one in (damaged, sound))
    new, old = versions
    assert plainly_worse(new, old)
    assert not plainly_worse(old, new)


def test_what_sound_models_do_names_nobody(chance):
    peers = [replica(t, mixed(chance, 0, loop, temperature=float(t))) for t in "01"]
    sound = mixed(chance, 0, loop, 200, temperature=0)
    cases = {
        "greedy loops": mixed(chance, 1, loop, temperature=0),
        "line breaks": [Answer([198] * 200, temperature=0)] * 100,
        "a benchmark": mixed(chance, 1, and_and, temperature=0, forced=True),
        "retries": sound + [Answer(AND_AND, prompt="say and", temperature=0)] * 500,
        "a few runaways among short answers": [[5, 6]] * 50 + ([[5, 6]] * 20 + [AND_AND]) * 20,
    }
    for name, answers in cases.items():
        assert not blamed(replica("a", answers), *peers), name


def test_a_burst_on_a_busy_replica_is_a_small_part_of_its_minute(chance):
    sound = [Answer([5, 6])] * 3000
    burst = [AND_AND] * 70
    assert not blamed(replica("a", sound + burst, seconds_apart=0.02))
    assert blamed(replica("a", sound + burst, seconds_apart=1))


def test_a_replicas_front_ends_add_up(chance):
    members = [replica(name, [AND_AND] * 8) for name in "ab"]
    assert not blamed(*members)
    for one in members:
        one.worker.replica = "server"
    (found,) = culprits(members)
    assert found.members == members


@pytest.mark.parametrize("replicas", [2, 8, 500])
def test_sound_fleets_with_unlike_traffic_raise_nothing(replicas):
    """Each replica's rates are from half to twice its fleet's, and it has 5 to 16,000 answers."""
    chance = np.random.default_rng(replicas)

    def counts(judged, rates):
        looped, collapsed, garbled, _ = map(int, chance.multinomial(judged, [*rates, 0]))
        found = {"looped": looped, "collapsed": collapsed, "garbled": garbled}
        return [AnswerCounts(decoding=AnswerCounts.SAMPLED, judged=judged, **found)]

    def member(name, usual):
        rates, judged = usual * 2 ** chance.uniform(-1, 1), int(5 * 3200 ** chance.random())
        recent, earlier = counts(min(judged, 64), rates), counts(max(judged - 64, 0), rates)
        model = Model(name="llm", outputs=Outputs(recent=recent, earlier=earlier))
        return Replica(Worker(id=str(name)), model)

    for _ in range(3000 // replicas):
        usual = np.array([0.35, 0.1, 0.01]) * 0.02 ** chance.random()
        assert not blamed(*(member(name, usual) for name in range(replicas)))


@pytest.mark.parametrize("table", [(9, 20, 1, 30), (20, 64, 30, 900), (16, 16, 0, 16)])
def test_the_chance_is_close_above_fishers_exact_one(table):
    bad, total, other_bad, other_total = table
    every = bad + other_bad
    ways = (math.comb(total, k) * math.comb(other_total, every - k) for k in range(bad, every + 1))
    exact = sum(ways) / math.comb(total + other_total, every)
    assert 0.999 * exact <= _fisher(*table) <= 1.05 * exact


def test_counts_that_cannot_be_true_are_left_out():
    odd = Outputs(recent=[AnswerCounts(judged=20, garbled=90), AnswerCounts(looped=1)])
    assert not blamed(Replica(Worker(id="a"), Model(outputs=odd)))
    assert OutputHealth.of([Outputs(entropy_sum=math.nan, entropy_samples=1)]).entropy is None
