"""Comparing replicas: who is blamed, and who must not be."""

import math
import random

import pytest

from tensortap_collector.analyze.peers import Replica
from tensortap_collector.analyze.variants import disputed_digests
from tensortap_collector.fleet.layers import diverging_layers
from tensortap_collector.fleet.weights import Tenure, differing_weights
from tensortap_proto.fleet_pb2 import Layer, Model, Parameter, Weights
from tensortap_proto.stored_pb2 import Worker

NAMES = [f"h.{number}.weight" for number in range(40)]
LAYERS = [f"h.{number}" for number in range(6)]
LISTS = {}  # by digest, as the store keeps them


def holding(number, damaged=(), *, host=None, service="llm", version="1", damage=1, **weights):
    checksums = tuple(index + 100 * damage * (name in damaged) for index, name in enumerate(NAMES))
    digest = hash(checksums) % 2**64
    LISTS[digest] = [Parameter(name=n, checksum=c) for n, c in zip(NAMES, checksums, strict=True)]
    weights = Weights(**{"layout": 7, "digest": digest} | weights)
    worker = Worker(id=f"w{number}", host=host or f"host{number}", service=service)
    return Replica(worker, Model(name="gpt2", version=version, weights=weights))


def sound(count):
    return [holding(100 + number) for number in range(count)]


def blamed(outliers):
    return sorted((outlier.replica.worker.id, outlier.tensor) for outlier in outliers)


def minutes(ages=None, *, load=0, is_exact=True):
    """For how long each worker has held its weights. By default the sound ones have for a day."""

    def tenure(replica):
        number = int(replica.worker.id[1:])
        age = (ages or {}).get(number, 1440 if number >= 100 else 1)
        return Tenure(age * 60_000, is_exact, load * 60_000, 10_000)

    return tenure


def damaged(replicas, *ages, **options):
    lists = {digest: LISTS[digest] for digest in disputed_digests(replicas)}
    return blamed(differing_weights(replicas, lists, minutes(*ages, **options)))


def extended(replica, *parameters):
    weights = replica.model.weights
    listed = [*LISTS[weights.digest], *parameters]
    weights.digest = hash(str(listed)) % 2**64
    LISTS[weights.digest] = listed
    return replica


def with_random(replica, count=1, module="pooler"):
    own = int(replica.worker.id[1:])
    return extended(
        replica, *(Parameter(name=f"{module}.w{n}", checksum=own) for n in range(count))
    )


def with_tables(replica, checksum=5, form=1):
    tables = (Parameter(name=f"{n}.freq", checksum=checksum, buffer_form=form) for n in range(30))
    return extended(replica, *tables)


def test_one_of_three_that_differs_is_named_with_its_parameter():
    (outlier,) = differing_weights([*sound(2), holding(1, ["h.3.weight"])], LISTS, minutes())
    assert outlier.replica.worker.id == "w1"
    assert outlier.fingerprint == ("weights", "gpt2", "h.3.weight")
    assert outlier.title == "Weight h.3.weight of gpt2 differs from its replicas"
    assert f"{103:016x}, and 2 replicas have {3:016x}" in outlier.evidence


def test_two_of_three_with_different_damage_are_both_named_in_any_order():
    replicas = [*sound(1), holding(1, ["h.3.weight"]), holding(2, ["h.5.weight", "h.6.weight"])]
    expected = [("w1", "h.3.weight"), ("w2", "h.5.weight"), ("w2", "h.6.weight")]
    assert damaged(replicas) == damaged(replicas[::-1]) == expected


def test_a_uniform_fleet_needs_no_parameter_list():
    assert disputed_digests(sound(50)) == set()


@pytest.mark.parametrize("size", [1, 2, 5])
def test_an_even_split_blames_nobody(size):
    others = [holding(number, ["h.3.weight"], host="one") for number in range(size)]
    assert damaged(sound(size) + others) == []


@pytest.mark.parametrize(
    "claim",
    [
        {"version": "2"},
        {"service": "other"},
        {"shard": "1/2"},
        {"revision": "r2"},
        {"layout": 8},
        {"updating": True},
        {"digest": 0},
    ],
    ids=lambda claim: next(iter(claim)),
)
def test_only_replicas_that_claim_the_same_weights_are_compared(claim):
    assert damaged([*sound(5), holding(1, ["h.3.weight"], **claim)]) == []


@pytest.mark.parametrize("updated", range(1, 6))
def test_no_stage_of_a_rolling_update_under_one_version_is_blamed(updated):
    assert damaged(sound(6 - updated) + [holding(n, NAMES) for n in range(updated)]) == []


@pytest.mark.parametrize(
    ("ages", "options", "named"),
    [
        ({1: 1, 100: 1.5, 101: 0.2}, {}, True),
        ({1: 11}, {}, True),
        ({1: 1440, 100: 30, 101: 11}, {}, True),
        ({1: 9}, {}, False),
        ({1: 25}, {"load": 15}, False),
        ({1: 5, 101: 4.9}, {}, False),
        ({1: 1440, 100: 30, 101: 2}, {}, False),
        ({1: 1, 100: 1, 101: 1}, {"is_exact": False}, False),
    ],
    ids=[
        *("started together", "joined later", "left behind", "first of a rollout", "slow loads"),
        *("an old one restarts in a rollout", "last of a rollout", "older agents reconnect"),
    ],
)
def test_a_wrong_checkpoint_is_named_unless_it_may_be_a_rollout(ages, options, named):
    replicas = [*sound(2), holding(1, NAMES)]
    assert damaged(replicas, ages, **options) == [("w1", "")] * named
    assert damaged(list(map(with_random, replicas)), ages, **options) == [("w1", "")] * named


def test_a_replica_that_has_yet_to_run_is_not_held_against_those_that_have():
    idle, *busy = holding(1, NAMES), *sound(2)
    for replica in busy:
        replica.model.steps = 1
    assert damaged([idle, *busy], {1: 1440}) == []
    idle.model.steps = 1
    assert damaged([idle, *busy], {1: 1440}) == [("w1", "")]


def test_no_checkpoint_is_wrong_without_a_stated_version_or_a_majority():
    unstated = [holding(n, NAMES * (n == 1), version="") for n in (1, 100, 101)]
    assert damaged(unstated, {1: 1440}) == []
    assert damaged([holding(n, NAMES, damage=n) for n in (100, 101, 102)]) == []


@pytest.mark.parametrize("count", [1, 12])
def test_random_parameters_hide_no_damage_and_no_diverging_layer(count):
    replicas = [with_random(one, count) for one in (*sound(2), holding(1, ["h.3.weight"]))]
    assert damaged(replicas) == [("w1", "h.3.weight")]
    replicas = [with_random(one, count) for one in (serving(1, FROM_H3), *peers(2))]
    assert diverging(replicas) == [("w1", "h.3")]


def test_a_random_head_may_have_any_size():
    replicas = [serving(1, (1, 1, 1, 1, 1, 5)), *peers(2)]
    assert diverging([with_random(one, module="h.5") for one in replicas]) == []


def test_a_large_fleet_with_random_parameters_is_compared_in_turns():
    random.seed(0)
    replicas = list(map(with_random, [*sound(150), holding(1, ["h.3.weight"])]))
    assert {tuple(damaged(replicas)) for _ in range(12)} == {(), (("w1", "h.3.weight"),)}


@pytest.mark.parametrize(
    ("usual", "odd", "gpu", "named"),
    [
        (5, {"checksum": 0}, "other", True),
        (5, {"checksum": 6}, "", True),
        (5, {"checksum": 6}, "other", False),
        (5, {"checksum": 6, "form": 2}, "", False),
        (0, {"checksum": 6}, "", False),
    ],
    ids=["zeroed", "wrong", "rounded on another GPU", "another length", "uninitialised"],
)
def test_buffers_that_differ_are_one_finding_unless_they_may(usual, odd, gpu, named):
    replicas = [with_tables(holding(1), **odd), *(with_tables(one, usual) for one in sound(2))]
    replicas[0].worker.gpu_model = gpu
    assert damaged(replicas) == [("w1", "0.freq")] * named


def test_replicas_that_list_other_buffers_still_have_their_layers_compared():
    assert diverging([with_tables(serving(1, FROM_H3)), *peers(2)]) == [("w1", "h.3")]


def test_damage_is_found_on_the_smaller_side_of_a_rolling_update():
    new = [holding(1, NAMES), holding(2, NAMES), holding(3, NAMES[1:])]
    assert damaged(sound(9) + new) == [("w3", "h.0.weight")]


def test_the_same_difference_is_damage_on_one_host_and_deliberate_on_several():
    assert damaged(sound(5) + [holding(n, ["h.3.weight"]) for n in (1, 2)]) == []
    bad_copy = [holding(n, ["h.3.weight"], host="one") for n in (1, 2)]
    assert damaged(sound(5) + bad_copy) == [("w1", "h.3.weight"), ("w2", "h.3.weight")]


def test_a_parameter_that_each_worker_has_of_its_own_blames_nobody():
    replicas = [holding(n, ["h.3.weight"], damage=n) for n in range(500)]
    assert damaged(replicas) == []
    assert len(disputed_digests(replicas)) <= 64


def test_a_worker_with_two_copies_has_one_vote():
    assert damaged([holding(1), holding(1), holding(2, ["h.3.weight"])]) == []


def test_a_vote_waits_for_a_list_that_could_turn_it():
    unheard = [holding(n, ["h.3.weight", "h.4.weight"]) for n in (2, 3, 4)]
    replicas = [*sound(2), holding(1, ["h.3.weight"]), *unheard]
    lists = {d: each for d, each in LISTS.items() if d != unheard[0].model.weights.digest}
    assert differing_weights(replicas, lists, minutes()) == []


def serving(number, gains=(1,) * 6, *, noise=0.02, windows=(1,) * 5, replica=None):
    """`gains` multiplies each layer, in the windows that are marked 1."""
    chance, replica = random.Random(number), replica or holding(number)
    replica.model.step_kind = "decode"
    for name, gain in zip(LAYERS, gains, strict=True):
        rms = [10 * gain**marked * chance.lognormvariate(0, noise) for marked in windows]
        replica.model.layers.append(Layer(name=name, rms=rms))
    return replica


def peers(count, **options):
    return [serving(100 + number, **options) for number in range(count)]


def diverging(replicas):
    return blamed(diverging_layers(replicas, LISTS))


FROM_H3 = (1, 1, 1, 3, 3, 2)


@pytest.mark.parametrize("count", [2, 7, 600])
def test_the_first_layer_to_diverge_is_named(count):
    (outlier,) = diverging_layers([serving(1, FROM_H3), *peers(count)])
    assert outlier.replica.worker.id == "w1"
    assert outlier.fingerprint == ("divergence", "gpt2", "h.3")
    assert outlier.title == "Layer h.3 of gpt2 diverges from its replicas"


@pytest.mark.parametrize(
    ("gains", "layer"),
    [
        ((1, 1, 0, 0.5, 1, 1), "h.2"),
        ((1, 1, 1.35, 2, 4, 9), "h.2"),
        ((20, 5, 5, 5, 5, 1), "h.0"),
        ((1.7, 2, 2, 2, 60, 60), "h.4"),
    ],
    ids=["dead", "growing", "first layer", "under other traffic"],
)
def test_a_fault_is_traced_to_where_it_begins(gains, layer):
    assert diverging([serving(1, gains), *peers(7)]) == [("w1", layer)]


def test_only_replicas_that_name_the_same_kind_of_step_are_compared():
    odd, others = serving(1, FROM_H3), peers(7)
    odd.model.step_kind = "up to 1,024 values a row"
    assert diverging([odd, *others]) == []
    for replica in others[:2]:
        replica.model.step_kind = odd.model.step_kind
    assert diverging([odd, *others]) == [("w1", "h.3")]
    for replica in (odd, *others):  # as older agents do, with their windows' totals
        replica.model.step_kind = ""
    assert diverging([odd, *others]) == []


@pytest.mark.parametrize("windows", [(1, 1), (0, 0, 0, 1, 1), (1, 1, 1, 1, 0), (1, -1, 1, -1, 1)])
def test_a_layer_must_stay_far_on_one_side_for_several_windows(windows):
    assert diverging([serving(1, FROM_H3, windows=windows), *peers(7)]) == []


@pytest.mark.parametrize(
    "gains",
    [(2.67, 3.47, 3.46, 3.43, 3.31, 1.57), (0.67, 0.16, 0.18, 0.22, 0.35, 0.93)],
    ids=["very short prompts", "decode steps only"],
)
def test_other_traffic_as_distilgpt2_shows_it_is_no_fault(gains):
    assert diverging([serving(1, gains), *peers(7)]) == []


@pytest.mark.parametrize(
    "gains",
    [(1, 2, 2, 2, 2, 1), (1, 11, 9, 9, 9, 2)],
    ids=["only the first layer agrees", "an elevenfold leap"],
)
def test_what_other_scripts_and_repeated_words_do_to_smollm2_is_no_fault(gains):
    assert diverging([serving(1, gains), *peers(7)]) == []


def test_peers_that_agree_exactly_do_not_make_a_small_difference_a_fault():
    assert diverging([serving(1, (1, 1, 1, 1.1, 1.1, 1.1), noise=0), *peers(7, noise=0)]) == []
    assert diverging([serving(1, FROM_H3, noise=0), *peers(7, noise=0)]) == [("w1", "h.3")]


@pytest.mark.parametrize(("odd", "usual"), [(1, 1), (2, 2), (4, 5)])
def test_a_second_pool_is_no_outlier(odd, usual):
    assert diverging([serving(n, FROM_H3) for n in range(odd)] + peers(usual)) == []


def test_other_weights_explain_other_statistics():
    assert diverging([serving(1, FROM_H3, replica=holding(1, NAMES)), *peers(7)]) == []


def test_a_worker_without_checksums_is_still_compared():
    unchecked = serving(1, FROM_H3, replica=holding(1, layout=0, digest=0))
    assert diverging([unchecked, *peers(2)]) == [("w1", "h.3")]


def test_layers_that_others_lack_and_values_that_cannot_be_are_left_out():
    deeper, broken, bare = serving(1, FROM_H3), serving(2), holding(3)
    deeper.model.layers.insert(0, Layer(name="h.0.mlp", rms=[1e9] * 5))
    for layer, value in zip(broken.model.layers, (math.nan, math.inf, -1), strict=False):
        layer.rms[:] = [value] * 5
    assert diverging([deeper, broken, bare, *peers(5)]) == [("w1", "h.3")]
