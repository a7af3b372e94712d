"""Judging canaries: who is blamed and for which layer, and who must not be."""

import dataclasses
import math
import random
import struct
from pathlib import Path

import pytest

from tensortap_collector.analyze import canaries as comparing
from tensortap_collector.analyze.canary_verdicts import digests_to_read, judge
from tensortap_collector.fleet.canaries import detect
from tensortap_collector.fleet.findings import FleetSummary
from tensortap_collector.query.canaries import subjects_of
from tensortap_collector.store.heartbeats import HeartbeatHeader, State, StoredHeartbeat
from tensortap_proto.canaries import SKETCH_SIZE, Run, distances, read_runs, write_runs
from tensortap_proto.fleet_pb2 import Canary, Check, Heartbeat, Model, Parameter, Weights
from tensortap_proto.stored_pb2 import Worker

LAYERS = [f"h.{number}" for number in range(16)]
MINUTE = 60_000
# Digest 2 has the weights of digest 1 with another table, and digest 3 has other weights.
LISTS = {
    digest: [Parameter(name="w", checksum=weight), Parameter(checksum=table, buffer_form=1)]
    for digest, weight, table in ((1, 7, 1), (2, 7, 2), (3, 8, 1))
}


def run(fault=None, size=0.01, *, loss=1.6, layers=LAYERS):
    """Off by `size` from the layer numbered `fault` on."""
    sketches = {
        name: [1 + (size if fault is not None and LAYERS.index(name) >= fault else 0)] * 8
        for name in layers
    }
    return Run(sketches=sketches, log_probabilities=[-loss if fault is None else -2] * 8, loss=loss)


SOUND = run()


def serving(name, first=SOUND, now=None, *, age=MINUTE, settings=None, checks=(), **labels):
    """`first` and `now` are each a run that came twice, or a pair."""
    pairs = [one if isinstance(one, tuple) else (one, one) for one in (first, now) if one]
    runs = [
        dataclasses.replace(one, number=at + 1, age_millis=age)
        for at, one in enumerate(sum(pairs, ()))
    ]

    def take(**defaults):
        return {key: labels.pop(key, default) for key, default in defaults.items()}

    weights = Weights(layout=1, **take(digest=1, shard="", bytes=10**9, updating=False))
    canary = take(input=1, dtype="float32", vocabulary=49152, routed=False)
    model = Model(name="lm", weights=weights, canary=canary, **take(version="1", steps=1))
    write_runs(model.canary, runs)
    header = HeartbeatHeader(
        **{"service": "llm", "worker": name, "state": State.LIVE, "collector": "", "relay": ""},
        **dict.fromkeys(("started", "seen", "since", "interval"), 0),
    )
    beat = Heartbeat(models=[model], checks=checks, resource=name.encode())
    beat.configuration.digest = 1 if settings else 0
    return StoredHeartbeat(header, Worker(id=name, service="llm", **labels), beat, {1: settings})


def peers(count, *runs, **options):
    return [serving(f"peer-{number}", *runs, **options) for number in range(count)]


def findings(*fleet):
    lists = {digest: LISTS[digest] for digest in digests_to_read(subjects_of(fleet, 0))}
    live = {("llm", one.worker.id): one for one in fleet}
    found = detect(FleetSummary(now=0, collector="", up_since={}, live=live, parameters=lists))
    return [one for one in found if not one.is_early]


def blamed(*fleet):
    found, backwards = (
        sorted((one.resource.decode(), one.tensor) for one in findings(*order))
        for order in (fleet, fleet[::-1])
    )
    assert found == backwards
    return found


def states(*fleet):
    verdicts = judge(subjects_of(fleet, 0), LISTS)
    return {one.worker.id: verdict.state for one, verdict in verdicts.items()}


def recorded(case, *, with_layers):
    """From `python -m benchmarks.canary smollm2 --save tests/data/canaries`."""
    path = Path(__file__).parents[2] / "data" / "canaries" / f"smollm2 {case}.pb"
    canary = Model.FromString(path.read_bytes()).canary
    runs = read_runs(canary)
    pair = tuple(one if with_layers else dataclasses.replace(one, sketches={}) for one in runs)
    return pair, canary.dtype


@pytest.mark.parametrize("with_layers", [True, False])
@pytest.mark.parametrize(
    ("case", "block"),
    [
        ("eager attention", None),
        ("bfloat16", None),
        ("float16", None),
        ("wrong RoPE base", 0),
        ("RoPE frequencies zero", 0),
        ("values of the next request", 0),
        ("attention scale +5%", 11),
        ("one channel lost", 11),
        ("shuffled weights", 11),
        ("noise", 11),
    ],
)
def test_a_real_model_s_faults_are_named_and_its_sound_variants_are_not(case, block, with_layers):
    sound, _ = recorded("sound", with_layers=with_layers)
    pair, dtype = recorded(case, with_layers=with_layers)
    expected = [] if block is None else [("odd", f"model.layers.{block}" if with_layers else "")]
    assert blamed(serving("odd", pair, dtype=dtype), *peers(2, sound)) == expected
    assert blamed(serving("odd", sound, pair, dtype=dtype)) == expected


def test_a_wrong_rope_base_stands_out_from_the_rounding_of_bfloat16():
    (sound, dtype), (pair, _) = (
        recorded(case, with_layers=True) for case in ("bfloat16", "wrong RoPE base")
    )
    found = blamed(serving("odd", pair, dtype=dtype), *peers(2, sound, dtype=dtype))
    assert found in ([("odd", "model.layers.0")], [("odd", "")])


def test_a_lone_replica_is_held_against_its_first_run():
    (found,) = findings(serving("odd", SOUND, run(11), gpu="GPU-7"))
    assert found.title == "Canary of lm differs from its first run, first in h.11"
    assert found.evidence.startswith("It is replica odd, on GPU GPU-7. Against its own first run")
    assert states(serving("a"), serving("b", SOUND, SOUND, input=2)) == {
        "a": "unknown",
        "b": "sound",
    }


def test_a_difference_counts_only_when_both_of_the_latest_runs_show_it():
    assert blamed(serving("odd", SOUND, (run(11), SOUND)), *peers(2)) == []
    assert blamed(serving("odd", SOUND, (run(4), run(11)))) == [("odd", "h.4")]


def test_a_first_run_that_was_the_odd_one_is_forgiven_by_the_peers():
    assert blamed(serving("odd", run(11), SOUND), *peers(2)) == []


def test_the_one_that_differs_from_its_peers_is_named_with_its_settings():
    odd = serving("odd", run(0), digest=2, version="2", settings={"rope": "10", "torch": "2.9"})
    (found,) = findings(odd, *peers(2, settings={"rope": "1000", "torch": "2.9"}))
    assert (found.resource, found.fingerprint) == (b"odd", ("canary", "lm", "h.0"))
    assert "it has rope=10 (others: 1000) and version=2 (others: 1)." in found.evidence


def test_of_two_the_past_or_the_loss_tells_which_is_wrong_and_else_it_is_unknown():
    assert blamed(serving("odd", SOUND, run(11)), *peers(1)) == [("odd", "h.11")]
    assert blamed(serving("odd", run(0, loss=3.5)), *peers(1)) == [("odd", "h.0")]
    assert blamed(serving("odd", run(11)), *peers(1)) == []
    assert set(states(serving("odd", run(11)), *peers(1)).values()) == {"unknown"}


def test_a_majority_is_not_right_for_being_one():
    assert blamed(serving("good"), *peers(2, run(3, loss=3.5))) == [
        *(("peer-0", "h.3"), ("peer-1", "h.3"))
    ]
    rolled_out = peers(3, run(3), service_version="2")
    assert blamed(serving("old", age=60 * MINUTE), *rolled_out) == []
    assert blamed(serving("old", age=60 * MINUTE), *peers(3, run(3))) == [("old", "h.3")]


def test_coarse_replicas_that_cannot_tell_two_exact_ones_apart_have_no_vote():
    assert blamed(serving("a"), serving("b", run(11)), *peers(5, dtype="bfloat16")) == []


@pytest.mark.parametrize(
    "other",
    [
        {"digest": 3},
        {"input": 2},
        {"shard": "1/2"},
        {"updating": True},
        {"dtype": "bfloat16"},
        {"dtype": "tfloat32"},
        {"dtype": "awq"},
        {"routed": True},
        {"gpu_model": "A100"},
        {"settings": {"model.quantization": "fp8"}},
        {"version": "2", "checks": [Check(name="checksums", model="lm", state=Check.PARTIAL)]},
    ],
    ids=lambda other: str(next(iter(other.items()))),
)
def test_other_weights_or_coarser_arithmetic_explain_a_small_difference(other):
    assert blamed(serving("odd", run(11, 0.004, loss=2)), *peers(3, run(15, 0, loss=2)))
    assert (
        blamed(serving("odd", run(11, 0.004, loss=2), **other), *peers(3, run(15, 0, loss=2))) == []
    )


def test_an_engines_switch_that_only_mentions_quantisation_explains_nothing():
    flags = {"vllm.model.quantization": "None", "vllm.model.allow_deprecated_quantization": "False"}
    odd = serving("odd", run(11, 0.004), settings=flags)
    assert blamed(odd, *peers(2, settings=flags)) == [("odd", "h.11")]


def test_without_checksums_only_a_stated_version_promises_equal_weights():
    assert blamed(serving("odd", run(11), digest=0), *peers(2, digest=0)) == [("odd", "h.11")]
    unstated = {"digest": 0, "version": ""}
    assert blamed(serving("odd", run(11), **unstated), *peers(2, **unstated)) == []


def test_a_model_that_is_noisy_by_nature_is_no_fault_and_one_noisy_replica_is():
    chance = random.Random(1)

    def noisy():
        return run(5, chance.uniform(0.1, 0.2)), run(5, chance.uniform(-0.2, -0.1))

    assert blamed(*(serving(f"w{n}", noisy(), noisy()) for n in range(5))) == []
    assert blamed(serving("odd", noisy(), noisy()), *peers(2)) == [("odd", "h.5")]
    assert blamed(serving("odd", SOUND, noisy())) == [("odd", "h.5")]


def test_no_layer_is_named_where_the_error_creeps_up_or_only_the_output_is_seen():
    creeping = Run(sketches={name: [1 + 0.002 * 1.5**at] * 8 for at, name in enumerate(LAYERS)})
    assert blamed(serving("odd", SOUND, creeping, dtype="bfloat16")) == [("odd", "")]
    outputs = (Run(sketches={"output": [value] * 8}) for value in (1, 2))
    assert blamed(serving("odd", *outputs)) == [("odd", "")]
    assert blamed(serving("odd", run(0, layers=())), *peers(2)) == [("odd", "")]


@pytest.mark.parametrize(
    ("loss", "options", "is_named"),
    [
        (7.8, {}, True),
        (math.nan, {}, True),
        (6.0, {}, False),
        (10.8, {"bytes": 10**7}, False),
        (10.8, {"vocabulary": 256}, False),
        (10.8, {"settings": {"vllm.load.load_format": "dummy"}}, False),
        (10.8, {"age": 1000}, False),
        (math.nan, {"steps": 0}, False),
    ],
)
def test_a_loss_near_guessing_needs_no_peer_and_no_past(loss, options, is_named):
    assert blamed(serving("odd", run(loss=loss), **options)) == [("odd", "")] * is_named


def test_a_replica_that_was_wrong_from_its_start_stays_one_finding_when_peers_arrive():
    odd = serving("odd", run(11, loss=7.8))
    assert [one.key for one in findings(odd)] == [one.key for one in findings(odd, *peers(2))]


def ranks(*pairs):
    return [
        serving(f"rank-{at}", *runs, replica="r", role="rank", rank=str(at), shard=f"{at}/2")
        for at, runs in enumerate(pairs)
    ]


def test_a_rank_is_named_only_if_the_sketches_can_tell():
    together = ranks((SOUND, run(11)), (SOUND, run(11)))
    assert blamed(*together) == [("rank-0", "h.11"), ("rank-1", "h.11")]
    assert findings(*together)[0].evidence.startswith("All 2 ranks of replica r may be")
    assert blamed(*ranks((SOUND, run(12)), (SOUND, run(11)))) == [("rank-1", "h.11")]
    assert blamed(*ranks((run(loss=9),), (Run(),))) == [("rank-0", ""), ("rank-1", "")]


@pytest.mark.parametrize(
    ("age", "others_age", "number", "named"),
    [(1, 11, 6, []), (1, 1, 6, [1]), (1, 21, 8, [0, 1]), (20, 30, 6, [0, 1])],
    ids=["unheard", "once missed a round", "has stopped", "waited enough"],
)
def test_a_fault_waits_for_the_other_ranks_only_while_they_may_follow(
    age, others_age, number, named
):
    fleet = ranks((SOUND, SOUND), (SOUND, run(11)))
    other, odd = (one.heartbeat.models[0].canary.runs[-1] for one in fleet)
    other.age_millis, odd.age_millis, odd.number = others_age * 1000, age * 1000, number
    assert blamed(*fleet) == [(f"rank-{rank}", "h.11") for rank in named]


@pytest.mark.parametrize(("fault", "named"), [(3, "rank-0"), (8, "rank-1")])
def test_a_pipeline_s_later_stage_is_not_blamed_for_what_it_was_given(fault, named):
    stages = ((run(layers=part), run(fault, layers=part)) for part in (LAYERS[:8], LAYERS[8:]))
    assert blamed(*ranks(*stages)) == [(named, f"h.{fault}")]


def test_absurd_canaries_do_not_hide_a_fault_in_another_model():
    chance = random.Random(2)
    numbers = (0, 1, -1, 3e38, math.nan, math.inf, -math.inf)

    def absurd():
        layers = chance.sample(["", "output", "h.0"], chance.randrange(4))
        return Run(
            sketches={name: [chance.choice(numbers)] * 8 for name in layers},
            rows=chance.randrange(2),
            log_probabilities=chance.choices(numbers, k=chance.randrange(3)),
            loss=chance.choice((None, *numbers)),
        )

    for _ in range(100):
        fleet = [
            serving(f"w{n}", (absurd(), absurd()), chance.choice((None, absurd())), input=2)
            for n in range(chance.randrange(1, 5))
        ]
        assert b"odd" in [one.resource for one in findings(*fleet, serving("odd", SOUND, run(3)))]


def test_the_comparisons_grow_with_the_fleet_and_not_with_its_square(monkeypatch):
    calls, compare = [], comparing.compare
    monkeypatch.setattr(comparing, "compare", lambda *given: calls.append(1) or compare(*given))
    assert findings(*(serving(f"w{n}", run(0, 0.01 * n)) for n in range(200))) == []
    assert len(calls) < 200 * 10


def test_two_models_are_the_same_or_differ_from_a_layer_on_or_cannot_be_compared():
    sound, odd, other = (
        one.heartbeat.models[0]
        for one in (serving("a"), serving("b", run(11)), serving("c", input=2))
    )
    assert comparing.compare_models(sound, sound).verdict == "same"
    found = comparing.compare_models(odd, sound)
    assert (found.verdict, found.layer, round(found.distance, 4)) == ("differs", "h.11", 0.01)
    for unlike in (other, Model()):
        assert comparing.compare_models(sound, unlike).verdict == "not comparable"


@pytest.mark.parametrize("layers", ["abc", "cb", "aab", ""])
def test_packed_sketches_are_as_far_apart_as_their_floats(layers):
    chance = random.Random(layers)

    def read(names):
        canary = Canary(dtype="float32")
        floats = [chance.random() for _ in range(SKETCH_SIZE * len(names))]
        canary.runs.add(layers=list(names), sketches=struct.pack(f"<{len(floats)}f", *floats))
        return read_runs(canary)[0].sketches

    for ours, theirs in (read(layers), read(layers)), (read(layers), read("abc")):
        assert list(distances(ours, theirs)) == list(dict.fromkeys(layers))
        assert distances(ours, theirs) == distances(dict(ours), dict(theirs))
