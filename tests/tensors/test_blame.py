"""Which layer and which requests an anomaly names."""

import math

import pytest
import torch
from torch import nn

import tensortap as tap
from tensortap._base import guard
from tensortap.tensors.probes.record import LAST_ROW
from tensortap_proto import attributes as names
from tests.tensors.models import anomalies, batch, corrupted, hooks_on, net, summaries, titles


@pytest.fixture
def seen():
    return []


@pytest.fixture
def model():
    return net()


@pytest.fixture
def watch(agent, model, seen):
    with tap.watch(model, name="net", on_anomaly=seen.append) as watch:
        yield watch


def run(model, steps):
    for _ in range(steps):
        model(batch().to(model.head.weight.dtype))


@pytest.mark.parametrize("healthy_steps", [0, 20])
@pytest.mark.parametrize(
    ("value", "kind"), [(math.nan, "nan"), (math.inf, "inf"), (1e30, "explosion")]
)
@pytest.mark.parametrize(
    ("leaf", "block"), [("blocks.2.up", "blocks.2"), ("stem", "blocks.0"), ("head", "output")]
)
def test_a_lasting_fault_names_its_block_then_its_leaf(
    watch, model, seen, leaf, block, value, kind, healthy_steps
):
    run(model, healthy_steps)
    with corrupted(model, f"{leaf}.weight", value):
        run(model, 3)
    assert [(a.tensor, a.block) for a in seen] == [(block, block), (leaf, block), (leaf, block)]
    assert seen[-1].kind == kind


def test_an_anomaly_goes_out_at_once_with_its_trace_rows_and_preceding_layers(agent, watch, model):
    def spoil(module, arguments, output):
        output[2, 0] = math.nan

    model.blocks[2].down.register_forward_hook(spoil)
    with tap.event("session", "batch"), watch.step(["a", "b", "c", "d"]):
        model(batch())
    agent.wait_for(lambda: agent.named("tensor.stats"))
    (anomaly,) = anomalies(agent)
    assert anomaly.span.status.message == "NaN in blocks.2"
    assert anomaly.span.parent_span_id == agent.span("batch").span_id
    assert anomaly.attributes[names.ANOMALY_REQUEST_IDS] == ["c"]
    assert anomaly.attributes[names.ANOMALY_ROWS] == [2]
    assert {name: tensor["nan"] for name, tensor in anomaly.tensors.items()} == {
        "blocks.0": 0,
        "blocks.1": 0,
        "blocks.2": 1,
    }


def test_a_finite_explosion_needs_the_layers_own_history_and_names_its_row(watch, model, seen):
    run(model, 20)
    x = batch()
    x[3] *= 20
    with watch.step(list("abcd")):
        model(x)
    assert seen == []
    x[3] *= 1e4
    with watch.step(list("abcd")):
        model(x)
    (anomaly,) = seen
    assert (anomaly.kind, anomaly.tensor, anomaly.request_ids) == ("explosion", "input", ("d",))
    assert anomaly.stats.absmax > anomaly.limit


def test_a_fault_never_becomes_the_new_normal(watch, model, seen):
    run(model, 20)
    with corrupted(model, "blocks.1.down.weight", 1e6):
        run(model, 100)
    assert len(seen) == 100
    assert {anomaly.tensor for anomaly in seen[1:]} == {"blocks.1.down"}


def test_a_jump_takes_the_blame_for_an_explosion_further_on(watch, model, seen):
    run(model, 20)
    model.blocks[1].register_forward_hook(lambda m, a, output: output * 30, prepend=True)
    model.blocks[3].register_forward_hook(lambda m, a, output: output * 30, prepend=True)
    run(model, 1)
    assert [(anomaly.kind, anomaly.tensor) for anomaly in seen] == [("explosion", "blocks.1")]


def test_running_close_to_overflow_is_said_once_a_window_and_hides_no_nan(agent, model):
    model.half()
    model.blocks[2].down.bias.data[0] = 55000
    model.blocks[3].up.weight.data[:, 0] = 0
    with tap.watch(model):
        run(model, 30)
        with corrupted(model, "blocks.3.up.weight"):
            run(model, 1)
    assert titles(agent) == [
        "Close to float16 overflow in blocks.2",
        "Close to float16 overflow in blocks.2.down",
        "NaN in blocks.3",
    ]
    assert summaries(agent)[0].attributes[names.STEPS] == 30


def test_checks_can_be_turned_off(agent, model):
    with tap.watch(model, explosion=None), corrupted(model, "head.weight", 1e30):
        run(model, 2)
    assert titles(agent) == []


def test_the_closer_look_ends_and_can_move_to_another_block(agent, watch, model, seen):
    standing = hooks_on(model)
    for leaf in ("blocks.1.up", "blocks.3.down", "blocks.0.down"):
        with corrupted(model, f"{leaf}.weight"):
            run(model, 2)
        assert seen[-1].tensor == leaf
    run(model, 70)
    assert hooks_on(model) == standing
    assert len(seen) == 6
    assert len(summaries(agent)[0].tensors) == 5


class Reordered(nn.Module):
    """Declared in one order and run in another, with one module that runs twice."""

    def __init__(self):
        super().__init__()
        self.last, self.shared, self.first = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)
        self.middle = nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.shared(self.middle(self.shared(self.first(x)))))


def test_the_first_bad_layer_is_first_in_time(agent):
    model = Reordered()
    with tap.watch(model), corrupted(model, "middle.weight"):
        model(torch.ones(1, 4))
        model(torch.ones(1, 4))
    assert titles(agent) == ["NaN in middle"] * 2


def test_a_stray_negative_infinity_is_an_anomaly_but_a_usual_one_is_a_mask(agent):
    def ban(module, arguments, output):
        output[:, 0] = -math.inf

    masked, plain = net(), net()
    masked.head.register_forward_hook(ban)
    with tap.watch(masked, leaves=True), tap.watch(plain, leaves=True):
        run(masked, 20)
        run(plain, 1)
        plain.head.register_forward_hook(ban, prepend=True)
        run(plain, 1)
    assert titles(agent) == ["Inf in head"]


@pytest.mark.parametrize("fill", [-1e4, -1e9, -math.inf])
def test_a_model_may_start_to_mask_its_output_at_any_time(watch, model, seen, fill):
    run(model, 20)
    model.head.register_forward_hook(
        lambda m, a, output: output.index_fill(1, torch.tensor(0), fill)
    )
    run(model, 40)
    assert tap.flush()
    assert seen == []


def test_a_slow_climb_does_not_become_the_new_normal(watch, model, seen):
    run(model, 20)
    for power in range(8):
        model(batch() * 10**power)
    assert {anomaly.kind for anomaly in seen} == {"explosion"}


@pytest.mark.parametrize(("live_rows", "expected"), [(2, [("b",)]), (1, [])])
def test_tensors_whose_rows_are_not_the_batch_blame_no_request(agent, seen, live_rows, expected):
    model, x = nn.Sequential(nn.LSTM(4, 4, num_layers=2, batch_first=True)), torch.ones(2, 3, 4)
    x[1] = math.nan
    with tap.watch(model, on_anomaly=seen.append) as watch:
        ids = ["a", "b"][:live_rows]
        with watch.step(ids, live_rows=live_rows):
            model(x)
    assert [anomaly.request_ids for anomaly in seen] == expected


def test_nan_in_padding_is_counted_apart(agent, watch, model, seen):
    with watch.step(["a", "b"], live_rows=2):
        model(batch(4, nan_rows=[2, 3]))
    output = summaries(agent)[0].tensors["output"]
    assert (output["count"], output["nan"], output["padding_nonfinite"]) == (10, 0, 10)
    assert seen == []


@pytest.mark.parametrize(
    ("rows", "nan_rows", "options", "expected"),
    [
        (3, [0, 2], {}, "ac"),
        (8, [1, 5], {"live_rows": 3}, "b"),
        (8, [2, 4, 7], {"rows_per_request": [2, 3, 1]}, "b"),
        (LAST_ROW + 9, [LAST_ROW + 1], {"rows_per_request": [LAST_ROW, 5, 4]}, None),
        (6, [5], {}, None),
    ],
)
def test_bad_rows_are_matched_to_requests(watch, model, seen, rows, nan_rows, options, expected):
    with watch.step(["a", "b", "c"], **options):
        model(batch(rows, nan_rows=nan_rows))
    (anomaly,) = seen
    assert (anomaly.request_ids, anomaly.attributed) == (tuple(expected or "abc"), bool(expected))


@pytest.mark.parametrize("profiling", [True, False])
def test_a_plain_call_takes_the_request_of_its_event(watch, model, seen, profiling):
    if not profiling:
        tap.profiler.stop()
    with tap.event("session", "generate", request_id="r1"):
        model(batch(nan_rows=[1]))
    assert seen[0].request_ids == ("r1",)


def test_bad_row_counts_warn_and_hide_nothing(watch, model, seen, caplog):
    with watch.step(["a", "b"], rows_per_request=[1]):
        model(batch(2, nan_rows=[1]))
    assert seen[0].request_ids == ("b",)
    assert "one count for each request id" in caplog.text


def test_a_failing_callback_does_not_reach_the_worker(agent, model):
    with tap.watch(model, on_anomaly=lambda anomaly: 1 / 0):
        model(batch(nan_rows=[0]))
    assert "ZeroDivisionError" in guard.guard.swallowed.pop()
    assert titles(agent) == ["NaN in input"]


def test_a_module_that_layers_share_is_not_blamed_for_what_a_later_layer_gives_it(agent, seen):
    class Block(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.up, self.activation = nn.Linear(8, 8), activation

        def forward(self, hidden):
            return self.activation(self.up(hidden))

    shared = nn.Tanh()
    model = nn.Sequential(Block(shared), Block(shared))
    with tap.watch(model, name="net", on_anomaly=seen.append) as watch:
        for bad in ("0", "1"):  # as when the first step's NaN lives on in a cache
            with corrupted(model, f"{bad}.up.weight", math.nan), watch.step(["r"]):
                model(torch.ones(1, 8))
    assert [anomaly.tensor for anomaly in seen] == ["0", "0"]
