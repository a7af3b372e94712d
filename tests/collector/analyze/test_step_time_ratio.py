"""Step times at equal load: on real models' recorded times, and on made-up ones with no noise."""

import math
import random
from statistics import mean

import pytest

from tensortap.tensors.step_times import Row
from tensortap_collector.analyze.step_times import by_phase, graph_share, merge, ratio
from tensortap_proto.step_times import Load
from tests.support.step_times import MODELS, recorded, summarised, unlike_traffic


def compared(rows, baseline, **options):
    return ratio(merge([summarised(rows, **options)]), merge([summarised(baseline)]))


def steps(tokens, seconds, count=50, **fields):
    return [Row(0, seconds, "prefill", Load(tokens, 1, tokens, tokens**2), **fields)] * count


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("part", ["tokens", "context"])
def test_unlike_traffic_reads_as_equal_and_a_slower_copy_as_its_factor(model, part):
    light, heavy = unlike_traffic(recorded(model), part, random.Random(0))
    less, more = (mean(getattr(row.load, part) for row in rows) for rows in (light, heavy))
    assert more > 1.5 * less
    sound, slow = compared(heavy, light), compared(light, heavy, factor=1.3)
    assert sound.low < 1 < sound.high
    assert 1 < slow.low < 1.3 < slow.high
    assert (sound.factor, slow.factor) == pytest.approx((1, 1.3), rel=0.1)


@pytest.mark.parametrize("model", MODELS)
def test_a_busy_machines_noise_widens_the_interval_and_does_not_mislead(model):
    for seed in range(4):
        light, heavy = unlike_traffic(recorded(model, "seconds"), "tokens", random.Random(seed))
        found = compared(heavy, light)
        assert found.low < 1 < found.high


def test_a_scaled_copy_reads_exactly():
    found = compared(recorded("distilgpt2"), recorded("distilgpt2"), factor=1.3)
    assert (found.factor, found.mean_factor, found.coverage) == pytest.approx((1.3, 1.3, 1))


@pytest.mark.parametrize("power", [0, 1, 1.5])
def test_loads_at_the_two_ends_of_each_bucket_are_corrected_for(power):
    def at(*sizes):
        return [row for size in sizes for row in steps(size, 0.001 * size**power)]

    # These pairs share their buckets, and differ in load by a third or more.
    found = compared(at(22, 45, 90, 180), at(17, 33, 65, 129))
    assert found.factor == pytest.approx(1, abs=0.03)
    assert found.low < 1 < found.high < 1.3


@pytest.mark.parametrize("power", [0, 1])
def test_with_one_bucket_the_effect_of_load_is_unknown_and_the_interval_says_so(power):
    found = compared(steps(90, 0.001 * 90**power), steps(65, 0.001 * 65**power))
    assert found.low < 1 < found.high


def test_rare_stalls_show_in_the_mean_only():
    found = compared(steps(8, 0.01, 100) + steps(8, 1.01, 1), steps(8, 0.01))
    assert (found.factor, found.mean_factor) == pytest.approx((1.05, 2), abs=0.01)


def test_coverage_is_the_share_of_time_that_was_compared():
    found = compared(steps(8, 0.01) + steps(99, 0.03), steps(8, 0.01))
    assert found.coverage == pytest.approx(0.25)


def test_a_fall_from_graphs_to_eager_is_a_slowdown():
    eager = merge([summarised(steps(8, 0.02, graph=False))])
    graphs = merge([summarised(steps(8, 0.01, graph=True))])
    assert ratio(eager, graphs).factor == pytest.approx(2)
    assert (graph_share(eager), graph_share(graphs), graph_share({})) == (0, 1, None)


def test_workers_add_up_by_phase_and_only_like_hardware_meets():
    rows = recorded("distilgpt2")
    one = merge([summarised(rows)])
    fleet = merge([summarised(rows), summarised(rows), summarised(rows, factor=5, hardware="T4")])
    assert list(by_phase(fleet)) == ["decode", "prefill"]
    found = ratio(one, fleet)
    assert (found.factor, found.baseline_steps) == (pytest.approx(1), 2 * found.steps)
    assert merge([summarised(rows)], lambda times: times.recent) == {}


@pytest.mark.parametrize(
    ("rows", "hardware", "reason"),
    [
        (steps(8, 0.01), "T4", "the hardware differs: T4 and H100"),
        (steps(8, 0.01), "", "the hardware is unknown"),
        ([], "H100", "no steps were timed"),
        ([Row(0, 0.01, "", Load())] * 50, "H100", "the steps' load is unknown"),
        (steps(64, 0.01), "H100", "no steps had the same load"),
        (steps(8, 0.01, on_device=True), "H100", "no steps had the same load"),
        (steps(8, 0.01, 5), "H100", "too few steps had the same load"),
    ],
)
def test_what_cannot_be_compared_says_why(rows, hardware, reason):
    assert compared(rows, steps(8, 0.01), hardware=hardware).reason == reason


@pytest.mark.parametrize("value", [math.nan, math.inf, -1])
@pytest.mark.parametrize("field", ["tokens", "typical_seconds", "mean_seconds", "spread"])
def test_an_impossible_bucket_is_left_out(field, value):
    times = summarised(steps(8, 0.01))
    setattr(times.past[0].buckets[0], field, value)
    assert merge([times]) == {}
