"""Layers' typical sizes, from a watch's steps to the comparison of replicas."""

import itertools
import random

import pytest
import torch

import tensortap as tap
from tensortap.tensors.summary import LEAST_STEPS
from tensortap_collector.analyze.peers import Replica
from tensortap_collector.fleet.layers import diverging_layers
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker
from tests.tensors.models import WIDTH, batch, described, net, summaries

_ids = itertools.count()


def steps(watch, model, shape, count=LEAST_STEPS, **options):
    for _ in range(count):
        with watch.step(**options):
            model(torch.randn(*shape, WIDTH))


def test_layers_have_the_median_rms_of_their_last_healthy_samples_until_an_update(agent):
    model, expected = net(), []
    with tap.watch(model) as watch:
        for window in range(10):
            outputs = [model(batch(rows) * (1 + window)) for rows in range(1, 10)]
            expected.append(sorted(one.square().mean().sqrt().item() for one in outputs)[4])
            model(batch(nan_rows=[0]))
            assert tap.flush()
        found = described(watch)
        assert [layer.name for layer in found.layers] == [
            *(f"blocks.{n}" for n in range(4)),
            "output",
        ]
        assert list(found.layers[-1].rms) == pytest.approx(expected[-8:], rel=1e-4)
        with watch.updating():
            model(batch())
        assert tap.flush()
        assert not described(watch).layers
    sampled = [one for one in summaries(agent) if names.STEP_KIND in one.attributes]
    assert {one.attributes[names.STEP_KIND] for one in sampled} == {found.step_kind}
    typical = [one.tensors["output"]["typical_rms"] for one in sampled]
    assert typical == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "options", "kind"),
    [
        ((4,), {"phase": "decode"}, "decode"),
        ((4,), {"phase": "prefill"}, ""),
        ((4,), {"phase": "mixed"}, ""),
        ((2,), {"rows_per_request": [1, 1]}, "decode"),
        ((4,), {"rows_per_request": [3, 1]}, ""),
        ((4,), {}, "up to 32 values a row"),
        ((4,), {"live_rows": 1}, "up to 32 values a row"),
        ((2, 40), {}, "up to 2,048 values a row"),
    ],
)
def test_a_steps_kind_comes_from_its_phase_or_its_rows(agent, shape, options, kind):
    model = net()
    with tap.watch(model) as watch:
        for _ in range(LEAST_STEPS):
            ids = [next(_ids), next(_ids)] if "rows_per_request" in options else ()
            steps(watch, model, shape, 1, request_ids=ids, **options)
        assert tap.flush()
        assert described(watch).step_kind == kind
        assert bool(described(watch).layers) == bool(kind)


def test_an_unknown_phase_is_counted_and_the_step_is_still_checked(agent):
    model = net()
    with tap.watch(model) as watch:
        steps(watch, model, (4,), 1, phase="Decode")
    assert tap.counters() == {"tensors.bad_step_arguments": 1}
    assert summaries(agent)


def test_a_sample_spans_windows_until_it_has_enough_steps_and_outlasts_its_first_request(agent):
    model, samples = net(), []
    with tap.watch(model) as watch:
        for request, count in [("a", 2), ("b", 2), ("c", 4), ("d", 300), ("d", 20), ("e", 1)]:
            steps(watch, model, (1,), count, request_ids=[request], phase="decode")
            assert tap.flush()
            samples.append(sum(len(layer.rms) for layer in described(watch).layers[:1]))
    assert samples == [0, 0, 1, 1, 1, 2]


def test_a_request_with_several_sequences_is_listed_once(agent):
    model, seen = net(), []
    with tap.watch(model, on_anomaly=seen.append) as watch, watch.step(["a", "a", "b", "a"]):
        model(batch(nan_rows=[0, 1, 3]))
    assert [(one.request_ids, one.attributed) for one in seen] == [(("a",), True)]


def served(name, *, cached, answers, gain=1):
    """A replica whose sequences' first tokens are huge from the second block on, as an LLM's."""
    model, chance, first_rows = net(), random.Random(name), []

    def sink(module, inputs, output):
        output[first_rows] *= 40

    model.blocks[1].register_forward_hook(sink)
    model.blocks[2].register_forward_hook(lambda module, inputs, output: output * gain)
    torch.manual_seed(len(name))
    with tap.watch(model, name="llm") as watch:
        for _ in range(4):
            for _ in range(8):
                ids, length = [next(_ids), next(_ids)], chance.randrange(2, 30)
                first_rows[:] = [] if cached else [0, length]
                steps(watch, model, (2 * length,), 1, request_ids=ids, phase="prefill")
                first_rows.clear()
                steps(watch, model, (2,), chance.choice(answers), request_ids=ids, phase="decode")
            assert tap.flush()
        assert len(described(watch).layers[0].rms) >= 4
        return Replica(Worker(id=name), described(watch))


def test_prefix_hits_and_answer_lengths_raise_nothing_and_a_scaled_layer_is_named(agent):
    peers = [served(name, cached=False, answers=range(1, 4)) for name in ("a", "bb")]
    for sound in (
        served("cached", cached=True, answers=range(1, 4)),
        served("verbose", cached=False, answers=range(20, 40)),
    ):
        assert diverging_layers([sound, *peers]) == []
    faulty = served("faulty", cached=True, answers=range(5, 10), gain=3)
    (outlier,) = diverging_layers([faulty, *peers])
    assert (outlier.replica.worker.id, outlier.tensor) == ("faulty", "blocks.2")
