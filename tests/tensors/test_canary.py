"""The canary of a watched module: what it says, when it runs, and that it leaves no trace."""

import copy
import math
import os
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import tensortap as tap
from tensortap.engines.engine import Engine
from tensortap.integrations.pytorch.canary import builtin, rounds
from tensortap.integrations.pytorch.canary.state import Keeper
from tensortap.tensors.canary import pace
from tensortap.tensors.canary.sketch import sketch
from tensortap.tensors.canary.text import TEXT, plain_tokens
from tensortap_proto.canaries import Run, distance, read_runs, write_runs
from tensortap_proto.fleet_pb2 import Canary, Check
from tests.support.memory import is_freed
from tests.tensors.models import (
    WIDTH,
    batch,
    changed_weights,
    described,
    hooks_on,
    net,
    summaries,
    titles,
)

FIXED = torch.linspace(-2, 2, 6 * WIDTH).reshape(6, WIDTH).sin()


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(pace, "SHARE", math.inf)
    monkeypatch.setattr(pace, "SHORTEST_PAUSE", 0)


def watched(model, given=FIXED, **options):
    return tap.watch(model, canary=lambda: model(given), **options)


def runs(watch):
    return read_runs(described(watch).canary)


def state(watch):
    (found,) = (one for one in watch._runner.checks() if one.name == "canary")
    return Check.State.Name(found.state), found.reason


def differing(one, other, tolerance=1e-4):
    errors = {name: distance(ours, other.sketches[name]) for name, ours in one.sketches.items()}
    return [name for name, error in errors.items() if not error <= tolerance]


def test_a_sketch_moves_by_the_relative_error_wherever_that_is():
    torch.manual_seed(0)
    x = torch.randn(32, 64)
    x[0] *= 1000  # as a language model's first token is

    def moved(y):
        return distance(sketch(x).tolist(), sketch(y).tolist())

    assert 0.003 < moved(x * (1 + 0.01 * torch.randn_like(x))) < 0.03
    assert 0.003 < moved(x * 1.01) < 0.03
    assert moved(x[[0, 2, 1, *range(3, 32)]]) > 0.05
    assert moved(x.roll(1, 1)) > 0.3
    assert sketch(torch.zeros(3, 4)).isfinite().all()
    assert sketch(torch.tensor([[1.0, -math.inf]])).isfinite().all()


def test_it_runs_at_the_start_and_names_the_layer_that_changes(agent, always_due):
    model = net()
    with watched(model) as watch:
        first, second = runs(watch)
        assert first == second
        assert list(first.sketches) == [*(f"blocks.{n}" for n in range(4)), "output"]
        model.blocks[2].act.negative_slope = 0.02
        model(batch())
        with watch.step():
            model(batch())
            model(batch())
        assert [run.number for run in runs(watch)] == [1, 2, 5, 6]
        assert differing(runs(watch)[-1], first) == ["blocks.2", "blocks.3", "output"]
        assert (state(watch), described(watch).canary.dtype) == (("ON", ""), "float32")
    assert hooks_on(model) == 0


def test_rounds_take_their_share_of_the_time_by_what_they_cost(agent, monkeypatch):
    now, model, calls = [0.0], net(), []
    monkeypatch.setattr(rounds, "time", types.SimpleNamespace(monotonic=lambda: now[0]))

    def canary():
        calls.append(threading.get_ident())
        now[0] += 0.1
        model(FIXED)

    with tap.watch(model, canary=canary) as watch:
        for _ in range(50):
            now[0] += 9
            model(FIXED)
        assert calls == [threading.get_ident()] * 2 * 6  # the first, then one every 81 s
        now[0] += 81
        watch.poll()
        assert len(calls) == 2 * 7


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.register_buffer("cache", torch.zeros(8))
        self.latest = None

    def forward(self, x):
        self.latest = self.layers(x)
        self.cache.copy_(self.latest.detach()[0])
        return self.latest + 0 * (torch.rand(1) + random.random() + np.random.rand())


def test_a_model_in_training_behaves_as_it_would_unwatched(agent, always_due):
    def serve(model):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        outputs = [model(batch()).tolist() for _ in range(3)]
        buffers = [buffer.tolist() for buffer in model.buffers()]
        modes = [module.training for module in model.modules()]
        return outputs, buffers, modes, model.latest.tolist(), random.random(), np.random.rand()

    model = Stateful()
    twin = copy.deepcopy(model)
    with watched(model):
        assert serve(model) == serve(twin)


@pytest.mark.parametrize(
    "norm", [lambda: nn.BatchNorm1d(8), lambda: nn.utils.spectral_norm(nn.Linear(8, 8))]
)
def test_a_norm_that_learns_from_traffic_is_no_fault(agent, always_due, norm):
    model = nn.Sequential(nn.Linear(WIDTH, 8), norm()).eval()
    with watched(model) as watch:
        model.train()(batch())
        assert (runs(watch), state(watch)[0]) == ([], "UNAVAILABLE")
        model.eval()(batch())
        assert ([run.number for run in runs(watch)], state(watch)[0]) == ([1, 2], "ON")


class Lazy(nn.Linear):
    """Its first call does something once, and sets a flag."""

    def __init__(self, once):
        super().__init__(WIDTH, WIDTH)
        self.once, self.done, self.table = once, False, torch.zeros(WIDTH)

    def forward(self, x):
        if not self.done:
            self.done, _ = True, self.once(self)
        return super().forward(x) + self.table


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("once", [lambda m: m.table.add_(1), lambda m: m.weight.mul_(2)])
def test_what_a_first_call_does_is_done_exactly_once(agent, always_due, once, inference):
    with torch.inference_mode(inference), torch.no_grad():
        model = Lazy(once).eval()
        expected = copy.deepcopy(model)(FIXED)
        with watched(model, checksums=False):
            assert all(torch.equal(model(FIXED), expected) for _ in range(3))


def test_it_is_no_step_of_any_watch(agent, always_due):
    model, other = net(), net()

    def canary():
        with second.step(["canary"]):
            tap.observe("seen", model(FIXED * math.nan) + other(FIXED))

    with tap.watch(other, name="other") as second, tap.watch(model, canary=canary) as watch:
        for _ in range(3):
            model(batch())
        assert (described(watch).steps, described(second).steps) == (3, 0)
        assert all(map(math.isnan, runs(watch)[-1].sketches["blocks.0"]))
    assert titles(agent) == []
    assert all("seen" not in summary.tensors for summary in summaries(agent))


def test_a_function_that_raises_is_tried_again(agent, always_due):
    model, given = net(), [FIXED[:, :3]]
    with tap.watch(model, canary=lambda: model(given[0])) as watch:
        model(batch())
        assert state(watch)[0] == "UNAVAILABLE"
        assert state(watch)[1].startswith("it raised RuntimeError")
        assert runs(watch) == []
        given[0] = FIXED
        model(batch())
        assert (state(watch)[0], len(runs(watch))) == ("ON", 2)
    with tap.watch(model, canary=lambda: None) as watch:
        assert state(watch) == ("UNAVAILABLE", "it ran none of the model's layers")


def test_inputs_are_told_apart_and_one_that_varies_is_never_sent():
    def hashed(given):
        with watched(net(), given) as watch:
            return described(watch).canary.input

    assert hashed(FIXED) == hashed(FIXED.clone()) != hashed(FIXED.flip(0))
    model = net()
    with tap.watch(model, canary=lambda: model(batch())) as watch:
        assert state(watch) == ("UNAVAILABLE", "its input differs from run to run")
        assert not described(watch).HasField("canary")


def test_new_weights_start_anew_and_damaged_ones_are_found_first(agent, always_due):
    model = net()
    with watched(model) as watch:
        with watch.updating():
            model.stem.weight.mul_(2)
            model(batch())
            assert runs(watch) == []
        assert state(watch) == ("UNAVAILABLE", "it has not run with these weights yet")
        model(batch())
        assert [run.number for run in runs(watch)] == [1, 2]
        model.head.weight = nn.Parameter(model.head.weight * 2)
        model(batch())
        assert [run.number for run in runs(watch)] == [1, 2]
        model.stem.weight.mul_(2)
        model(batch())
        assert changed_weights(agent) == ["stem.weight"]


def test_the_dtype_is_the_coarsest_that_the_canary_itself_uses(agent, always_due):
    model = net()
    with watched(model) as watch, torch.autocast("cpu"):
        model(batch())
        assert runs(watch)[-1] == runs(watch)[0]
    with tap.watch(model, canary=torch.autocast("cpu")(lambda: model(FIXED))) as watch:
        assert described(watch).canary.dtype == "bfloat16"


@pytest.mark.parametrize("switch", ["precision", "adapter"])
def test_a_switch_between_steps_does_not_make_a_fault_the_first_run(agent, always_due, switch):
    model, mode = net(), {"coarse": False}

    def canary():
        with torch.autocast("cpu", enabled=mode["coarse"] and switch == "precision"):
            model(FIXED)

    def step(coarse):
        mode["coarse"] = coarse
        model.stem._disable_adapters = coarse and switch == "adapter"
        model(batch())

    model.stem._active_adapter = "lora"
    with tap.watch(model, canary=canary) as watch:
        step(coarse=True)
        assert [run.number for run in runs(watch)] == [1, 2]
        model.blocks[2].act.negative_slope = 0.02
        step(coarse=False)
        assert differing(runs(watch)[-1], runs(watch)[0])[0] == "blocks.2"
        assert state(watch)[0] == "ON"


def test_a_cast_there_and_back_starts_anew_without_checksums(agent, always_due):
    model = net()
    with tap.watch(
        model, canary=lambda: model(FIXED.to(model.stem.weight.dtype)), checksums=False
    ) as watch:
        for dtype in (torch.bfloat16, torch.float32):
            model.to(dtype)(batch().to(dtype))
            assert ([run.number for run in runs(watch)], state(watch)[0]) == ([1, 2], "ON")


def test_a_cache_that_grows_is_an_input_that_varies():
    class Cached(nn.Linear):
        def forward(self, x, cache):
            cache.seen.append(x)
            return super().forward(sum(cache.seen))

    model = Cached(WIDTH, 2)
    cache = types.SimpleNamespace(seen=[], get_seq_length=lambda: len(cache.seen))
    with tap.watch(model, canary=lambda: model(FIXED, cache)) as watch:
        assert state(watch) == ("UNAVAILABLE", "its input differs from run to run")


def test_a_failed_step_starts_no_round(agent, always_due):
    with watched(net()) as watch:
        with pytest.raises(MemoryError), watch.step():
            raise MemoryError
        assert len(runs(watch)) == 2


def test_it_waits_for_other_threads_once_the_model_is_put_into_training(agent, always_due):
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.Dropout()).eval()
    with watched(model) as watch:
        model.train()
        with watch.step():
            other = threading.Thread(target=model, args=(FIXED,))
            other.start(), other.join()
            assert len(runs(watch)) == 2
        assert runs(watch)[2:] == runs(watch)[:2]


@pytest.mark.parametrize("only_torch", [False, True])
def test_another_thread_s_random_numbers_do_not_go_on_being_repeated(only_torch):
    keeper, drawn = Keeper(only_torch=only_torch), []
    for is_busy in (True, False, True, True):
        with keeper.random_state([]):
            drawn += [random.random()] if is_busy else []
    assert drawn[1] != drawn[2]
    assert (drawn[0] != drawn[1]) == only_torch


def test_canaries_that_overlap_leave_compilation_on():
    import torch._dynamo

    one, other = builtin._eagerly(), builtin._eagerly()
    one.__enter__(), other.__enter__()
    one.__exit__(None, None, None), other.__exit__(None, None, None)
    assert torch._dynamo.eval_frame._stance.stance == "default"


def test_a_compiled_model_gives_what_it_gave_before(agent, always_due):
    model = net()
    called = [model]
    with tap.watch(model, canary=lambda: called[0](FIXED)) as watch:
        called[0] = torch.compile(model, backend="eager")
        called[0](batch(6))
        first, *_, latest = runs(watch)
        assert (latest.number, differing(first, latest), described(watch).steps) == (4, [], 1)


def test_it_does_not_run_under_a_transform_or_keep_the_model_alive(agent, always_due):
    model = net()
    watch = watched(model)
    torch.vmap(model)(torch.zeros(2, 3, WIDTH))
    assert len(runs(watch)) == 2
    gone = weakref.ref(model)
    del model
    assert is_freed(gone)
    watch.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_from_its_parents_runs(agent, always_due):
    model = net()
    with watched(model) as watch:
        if not (child := os.fork()):
            try:
                model(FIXED)
                os._exit(runs(watch)[-1].number)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4


@pytest.mark.parametrize("canary", [True, FIXED, "yes", net()])
def test_what_cannot_be_a_canary_is_refused(canary):
    model = net()
    with pytest.raises(TypeError, match=r"canary=lambda: model\(fixed_input\)"):
        tap.watch(model, canary=canary)
    assert hooks_on(model) == 0


def test_only_a_tokenizer_that_knows_english_gives_text():
    def by_word(text):
        return [sum(word.encode()) * 7 + ord(word[0]) for word in text.split()]

    assert plain_tokens(by_word, 50000) == (by_word(TEXT), True)
    for encode in (None, str.encode, lambda text: [0] * 30, lambda text: [], by_word):
        tokens, is_text = plain_tokens(encode, 300)
        assert (len(tokens), max(tokens) < 300, is_text) == (32, True, False)


@pytest.mark.parametrize(("dtype", "noise"), [("float32", 0), ("bfloat16", 0.01)])
def test_eighty_layers_take_a_few_kilobytes(dtype, noise):
    sent = [
        Run(n, 5, {f"model.layers.{k}": (0.5 + n * noise,) * 8 for k in range(80)}, 0, (-1,) * 31)
        for n in range(4)
    ]
    write_runs(canary := Canary(dtype=dtype), sent)
    assert canary.ByteSize() < 7500
    for one, other in zip(read_runs(canary), sent, strict=True):
        assert (one.number, differing(other, one, 1e-3)) == (other.number, [])


def test_an_engines_canary_is_the_same_wherever_its_rows_are(agent):
    model, engine, tokens = net(), Engine("engine", None), [1, 2, 3, 4, 0, 1]
    engine.model_loaded(model, layers=["blocks"], checksums=False, shard=None)
    for others, pieces in ((0, [(0, 6)]), (3, [(0, 2), (0, 4), (2, 3), (5, 1)])):
        engine.canary.begin(tokens)
        for position, count in pieces:
            engine.begin_warmup()
            engine.canary.rows(others, position, count)
            logits = model(torch.cat([batch(others), FIXED[position:][:count], batch(others)]))
            engine.canary.logits(position, logits[others:][:count])
            engine.end_warmup()
        engine.canary.end()
    whole, split = runs(engine._watch)
    expected = model(FIXED).log_softmax(1)[range(5), tokens[1:]].tolist()
    engine.close()
    assert (whole.rows, split.rows, len(split.sketches), differing(whole, split)) == (6, 6, 4, [])
    assert split.log_probabilities == pytest.approx(expected, abs=1e-5)
