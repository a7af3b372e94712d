"""Faults that are easy to miss or misplace, and sound models that are easy to take for faulty."""

import math

import pytest
import torch
import transformers
from torch import nn

import tensortap as tap
from tensortap._base import clock
from tensortap._core.step import Step
from tensortap.tensors.watch import runner_of
from tests.tensors.models import (
    WIDTH,
    batch,
    changed_weights,
    corrupted,
    flip,
    hooks_on,
    net,
    titles,
)


class Apply(nn.Module):
    def __init__(self, function=lambda x: x + 0):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.fixture
def seen():
    return []


@pytest.fixture
def watching(agent, seen):
    watches = []

    def watch(model, **options):
        watches.append(tap.watch(model, on_anomaly=seen.append, checksums=False, **options))
        return watches[-1]

    torch.manual_seed(0)
    with torch.no_grad():
        yield watch
    for one in watches:
        one.close()


def said(seen):
    return [(one.kind, one.tensor, "".join(one.request_ids), one.attributed) for one in seen]


def change(module, function):
    return module.register_forward_hook(lambda m, a, output: function(output), prepend=True)


def test_near_overflow_hides_no_inf_and_names_no_request_that_only_runs_hot(watching, seen):
    model = Stack(Apply(lambda x: x * 500), Apply(lambda x: x * 1.2), Apply(lambda x: x / 100))
    watch = watching(model)
    for _ in range(3):
        with watch.step(list("abc")):
            model(torch.tensor([[1.0], [120], [100]]).half())
    assert said(seen) == [("inf", "layers.1", "b", True)] * 3


def test_an_explosion_that_ends_in_nan_is_one_nan_that_names_both_layers(agent, watching, seen):
    model = Stack(Apply(), Apply(), Apply(lambda x: x * x - x * x + 1))
    watching(model)
    model(batch())
    change(model.layers[1], lambda x: x * 1e30)
    model(batch())
    assert [(one.kind, one.tensor) for one in seen] == [("nan", "layers.1")]
    assert titles(agent) == ["NaN in layers.2, after exploding values in layers.1"]


def test_one_requests_explosion_hides_no_other_requests_nan(watching, seen):
    model = net()
    watch = watching(model)
    model(batch())
    change(model.blocks[0], lambda x: x * torch.tensor([[1e8], [1]]))
    change(model.blocks[2], lambda x: x * torch.tensor([[1], [math.nan]]))
    with watch.step(["a", "b"]):
        model(batch(2))
    assert said(seen) == [("nan", "blocks.2", "ab", False), ("explosion", "blocks.0", "a", True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 3, 64), (1, 1, 64), (5, 64), (4, 3, 64)])
def test_a_first_tokens_massive_values_are_sound_behind_a_cached_prefix(
    watching, seen, shape, dtype
):
    def sink(x):
        x = x.clone()
        x[..., 0, 7] += 30000 * missed
        return x

    model, missed = Stack(Apply(), Apply(sink), Apply()), False
    watching(model)
    for step in range(30):
        missed = step >= 24
        model(torch.randn(shape, dtype=dtype))
    assert seen == []
    change(model.layers[0], lambda x: x * 1000)
    model(torch.randn(shape, dtype=dtype))
    assert [(one.kind, one.tensor) for one in seen] == [("explosion", "layers.0")]


def test_a_range_that_keeps_coming_back_is_learned(watching, seen):
    model = Stack(Apply(), Apply(lambda x: x * gain))
    watching(model)
    for step in range(100):
        gain = 500 if step > 20 and step % 2 else 1
        model(batch())
    assert len(seen) == 8


@pytest.mark.parametrize(("start", "alarms"), [(0, 0), (0.01, 8)])
def test_inputs_that_are_louder_than_the_first_raise_no_lasting_alarm(
    watching, seen, start, alarms
):
    model = net()
    watching(model)
    for step in range(60):
        model(batch() * (start if step < 20 else 3000))
    assert [one.tensor for one in seen] == ["input"] * alarms


def test_announced_weights_get_new_baselines(watching, seen):
    model = net()
    watch = watching(model)
    for step in range(25):
        if step == 20:
            with watch.updating():
                model.stem.weight *= 1000
        model(batch())
    assert seen == []


@pytest.mark.parametrize("block", [1, 3])
def test_a_block_that_turns_to_zeros_is_named_in_every_step(agent, watching, seen, block):
    model = net()
    watch = watching(model)
    for step in range(40):
        if step == 20:
            change(model.blocks[block], torch.zeros_like)
        with watch.step(["a", "b"]):
            model(batch(2))
    assert said(seen) == [("zeros", f"blocks.{block}", "ab", True)] * 20
    assert titles(agent)[0] == f"Only zeros in blocks.{block}"


def test_zeros_from_a_blank_input_or_an_adapter_that_is_off_are_sound(watching, seen):
    class Adapted(Stack):
        def forward(self, x):
            return sum(layer(x) for layer in self.layers)

    model = Adapted(Apply(), Apply(lambda x: x * scale))
    watching(model)
    for step in range(30):
        scale = step < 20
        model(batch() * (step < 25))
    assert seen == []


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.decoder = nn.Linear(WIDTH, WIDTH), net()
        self.late = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def decode(self, z):
        return self.decoder(self.before(z))

    def backwards(self, z):
        for layer in reversed(self.late):
            z = layer(z)
        return z


@pytest.mark.parametrize("healthy", [0, 3])
@pytest.mark.parametrize(
    ("method", "leaf", "names"),
    [
        ("decode", "before", ["before", "before"]),
        ("decode", "decoder.blocks.1.up", ["decoder.blocks.1", "decoder.blocks.1.up"]),
        ("decode", "decoder.head", ["decoder", "decoder.head"]),
        ("backwards", "late.1", ["late.1", "late.1"]),
    ],
)
def test_another_entry_method_is_reported_before_it_returns(
    watching, seen, method, leaf, names, healthy
):
    model = Autoencoder()
    watch = watching(model)
    for _ in range(healthy):
        getattr(model, method)(batch())
    with corrupted(model, f"{leaf}.weight"):
        for count, request in enumerate("ab", 1):
            with tap.event("session", "image", request_id=request):
                getattr(model, method)(batch())
                assert len(seen) == count
    assert said(seen) == [("nan", name, one, True) for name, one in zip(names, "ab", strict=True)]
    assert runner_of(watch).steps == healthy + 2


def test_a_batch_that_is_sorted_on_its_way_to_the_model_is_unattributed(watching, seen):
    def encode(x):
        return model(x[x[:, 0].argsort()])

    def forward(x):
        return model(x)

    model = net()
    watch = watching(model)
    for call in (encode, forward):
        with watch.step(list("abc")):
            call(batch(3, nan_rows=[0]))
    assert said(seen) == [("nan", "input", "abc", False), ("nan", "input", "a", True)]


def test_a_square_tensor_is_unattributed_until_a_step_has_shown_the_batch_first(watching, seen):
    model = Stack(Apply(), Apply())
    watch = watching(model)
    for length in (3, 5, 3):
        x = torch.ones(3, length, 4)
        x[1, 2] = math.nan
        with watch.step(list("abc")):
            model(x)
    assert [one.request_ids for one in seen] == [("a", "b", "c"), ("b",), ("b",)]


def test_packed_tokens_behind_a_batch_of_one_are_rows(watching, seen):
    model = Stack(Apply(), Apply())
    watch = watching(model)
    for token in (7, 3):  # the first is padding
        x = torch.ones(1, 8, 4)
        x[0, token] = math.nan
        with watch.step(list("abc"), rows_per_request=[2, 3, 1]):
            model(x)
    assert said(seen) == [("nan", "input", "b", True)]


@pytest.mark.parametrize(("value", "kind"), [(math.inf, "inf"), (1e30, "explosion")])
@pytest.mark.parametrize("healthy", [0, 20])
def test_a_bad_keyword_input_is_named_at_once(watching, seen, value, kind, healthy):
    model, x = net(), batch()
    watching(model)
    for _ in range(healthy):
        model(x=x)
    x[1, 1] = value
    model(x=x)
    assert [(one.kind, one.tensor) for one in seen] == [(kind, "input.x")]


def test_an_input_whose_gaps_the_model_fills_takes_no_blame(watching, seen):
    model = Stack(Apply(torch.nan_to_num), nn.Linear(WIDTH, WIDTH))
    watching(model)
    model(batch(nan_rows=[0]))
    with corrupted(model, "layers.1.weight"):
        model(batch(nan_rows=[0]))
    assert [one.tensor for one in seen] == ["layers.1"]


def test_an_explosion_behind_a_blocks_last_norm_is_found(watching, seen):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=3, vocab_size=50, **sizes)
    model, leaf = transformers.BertModel(config).eval(), "encoder.layer.1.output.dense"
    watch = watching(model)
    for step in range(22):
        if step == 20:
            change(model.get_submodule(leaf), lambda x: x * 1e6)
        assert model(torch.randint(1, 50, (2, 6))).last_hidden_state.abs().max() < 10
    assert [(one.kind, one.block) for one in seen] == [("explosion", "encoder.layer.1")] * 2
    assert seen[-1].tensor == leaf
    watch.close()
    assert not hooks_on(model.encoder.layer[0].output)


def engine_with_stale_cache(watching):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.o_proj, self.left = nn.Linear(WIDTH, WIDTH), 0.0

        def forward(self, x):
            attended, self.left = x + 0 * self.left, x.sum()
            return self.o_proj(attended)

    model = Stack(*(nn.Sequential() for _ in range(2)))
    model.layers[0].add_module("mlp", nn.Linear(WIDTH, WIDTH))
    model.layers[1].add_module("self_attn", Attention())
    runner = runner_of(watching(model))

    def serve(request):
        runner.begin(step := Step(request_ids=(request,), shared_cache=True))
        model(batch(1))
        runner.end(step)

    with corrupted(model, "layers.0.mlp.weight"):
        serve("guilty")
    return model, serve


def test_a_nan_that_an_engines_cache_hands_on_stays_in_the_first_issue(agent, watching, seen):
    model, serve = engine_with_stale_cache(watching)
    for request in ("next", "third"):
        model.layers[1].self_attn.left = math.nan
        serve(request)
    assert [(one.block, *one.request_ids) for one in seen] == [
        ("layers.0", request) for request in ("guilty", "next", "third")
    ]
    assert titles(agent)[1:] == [
        f"NaN in {reader}, whose KV cache may hold one from an earlier step"
        for reader in ("layers.1", "layers.1.self_attn")
    ]


@pytest.mark.parametrize(("minutes", "blocks"), [(0, [0, 0, 1]), (2, [0, 1, 1])])
def test_a_second_fault_in_a_later_block_is_not_put_down_to_the_cache(
    agent, watching, seen, monkeypatch, minutes, blocks
):
    model, serve = engine_with_stale_cache(watching)
    monkeypatch.setattr(clock, "offset_ns", clock.offset_ns + minutes * 60 * 10**9)
    model.layers[1].self_attn.left = 0.0
    with corrupted(model, "layers.1.self_attn.o_proj.weight"):
        serve("next")
        serve("third")
    assert [one.block for one in seen] == [f"layers.{block}" for block in blocks]


def test_a_lasting_fault_in_a_later_block_gets_its_own_blame(agent, watching, seen, monkeypatch):
    model, serve = engine_with_stale_cache(watching)
    model.layers[1].self_attn.left = 0.0
    model.layers[1].register_forward_hook(lambda *call: call[-1] * math.nan, prepend=True)
    for request in ("soon", "later", "last"):
        monkeypatch.setattr(clock, "offset_ns", clock.offset_ns + 25 * 10**9)
        serve(request)
    assert seen[-1].block == "layers.1"


def test_a_nan_in_attention_goes_with_a_new_fault_and_not_an_old_one(
    agent, watching, seen, monkeypatch
):
    model, serve = engine_with_stale_cache(watching)
    monkeypatch.setattr(clock, "offset_ns", clock.offset_ns + 20 * 60 * 10**9)
    for request in ("next", "third"):
        model.layers[1].self_attn.left = math.nan
        serve(request)
    assert [one.block for one in seen] == ["layers.0", "layers.1", "layers.1"]


def read_weights(watch):
    for _ in range(3):
        runner_of(watch).checksums.slice(1e6)


def rwkv():
    config = transformers.RwkvConfig(vocab_size=50, hidden_size=16, num_hidden_layers=8)
    return transformers.RwkvForCausalLM(config).eval()


def halving():
    def once(module, arguments):
        handle.remove()
        module.weight.data.div_(2)

    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8))
    handle = model[1].register_forward_pre_hook(once)
    return model


def renormalising():
    return nn.Sequential(nn.Embedding(50, 8, max_norm=1), nn.Linear(8, 8))


@pytest.mark.parametrize("build", [rwkv, halving, renormalising])
def test_a_model_may_rewrite_its_own_weights_and_a_later_flip_is_still_found(agent, build):
    model = build()
    name, weight = list(model.named_parameters())[-1]
    with tap.watch(model) as watch, torch.no_grad():
        for token in range(4):
            model(torch.tensor([[token, token + 9]]))
            read_weights(watch)
        assert changed_weights(agent) == []
        flip(weight)
        read_weights(watch)
    assert changed_weights(agent) == [name]


def test_a_flip_before_the_first_call_is_not_taken_for_the_models_own(agent):
    model = halving()
    with tap.watch(model):
        flip(model[0].weight)
        model(torch.tensor([1]))
    assert changed_weights(agent) == ["0.weight"]


def test_an_explosion_in_one_part_of_a_pass_hides_no_nan_in_the_next(watching, seen):
    model = Autoencoder()
    watching(model)
    with corrupted(model, "before.weight", 1e30), corrupted(model, "decoder.blocks.1.up.weight"):
        model.decode(batch())
    assert [one.kind for one in seen] == ["explosion", "nan"]


def test_a_threshold_that_finds_nothing_is_sound(watching, seen):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU(), nn.Flatten())
    model[0].weight.fill_(1)
    watching(model)
    for step in range(24):
        found = model(torch.randn(1, 1, 32, 32) - (10 if step > 20 else model[0].bias))
    assert not found.any()
    assert seen == []


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 8, padding_idx=0)
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(2))

    def forward(self, ids, mask, segments):
        x = self.embed(ids + segments) * mask
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize(
    ("name", "usual"),
    [
        ("ids", torch.ones(2, 3, dtype=torch.long)),
        ("mask", torch.ones(2, 3, 1, dtype=torch.bool)),
        ("mask", torch.ones(2, 3, 1)),
        ("mask", 0.5),
    ],
    ids=["padding", "mask", "float mask", "scale"],
)
def test_zeros_that_an_argument_asks_for_are_sound_and_a_fault_is_still_found(
    watching, seen, name, usual
):
    model, ids = Masked(), torch.ones(2, 3, dtype=torch.long)
    given = {"ids": ids, "mask": 1, "segments": ids * 0, name: usual}
    watching(model)
    for _ in range(20):
        model(**given)
    assert not model(
        **given | {name: 0.0 if type(usual) is float else torch.zeros_like(usual)}
    ).any()
    assert seen == []
    change(model.layers[0], torch.zeros_like)
    model(**given)
    assert [(one.kind, one.tensor) for one in seen] == [("zeros", "layers.0")]


def test_an_expert_that_gets_no_token_is_sound_with_leaves(watching, seen):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.expert = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU())

        def forward(self, x):
            return x + self.expert(x * routed)

    model = Stack(Mixture(), Mixture())
    watching(model, leaves=True)
    for step in range(24):
        routed = step < 20
        model(batch())
    assert seen == []


def prepare(x):
    return x[x[:, 0].argsort()]


class Client:
    def __init__(self, model):
        self.model = model

    def collate(self, x):
        return torch.stack(sorted(x, key=len))

    def by_function(self, x):
        return self.model(prepare(x))

    def by_method(self, x):
        return self.model(self.collate(x))

    def by_slice(self, x):
        return self.model(torch.stack(list(x)[::-1]))

    def deduplicated(self, x):
        return self.model(x[torch.tensor([2, 1, 0]).unique()])


@pytest.mark.parametrize("method", ["by_function", "by_method", "by_slice", "deduplicated"])
def test_a_batch_that_a_helper_reorders_is_unattributed(watching, seen, method):
    model = net()
    with watching(model).step(list("abc")):
        getattr(Client(model), method)(batch(3, nan_rows=[0]))
    assert said(seen) == [("nan", "input", "abc", False)]


def test_generate_keeps_its_rows_in_order(watching, seen):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=50, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    with corrupted(model, "model.embed_tokens.weight"), watching(model).step(["a", "b"]):
        model.generate(torch.tensor([[3, 4, 5], [1, 4, 5]]), max_new_tokens=1)
    assert [(one.request_ids, one.attributed) for one in seen] == [(("b",), True)]


def test_a_model_may_rescale_its_weights_whenever_its_mode_changes(agent):
    model = rwkv()
    name, weight = list(model.named_parameters())[-1]
    with tap.watch(model) as watch, torch.no_grad():
        for training in (False, False, False, True, False, True, False):
            model.train(training)(torch.tensor([[1, 2]]))
            read_weights(watch)
        assert changed_weights(agent) == []
        flip(weight)
        read_weights(watch)
    assert changed_weights(agent) == [name]


def test_an_input_on_another_device_than_the_models_opens_none(watching, monkeypatch):
    model = net()
    devices = runner_of(watching(model)).devices
    devices.opened, opened = {"cuda:0": devices.opened["cpu"]}, []
    monkeypatch.setattr(devices, "open", opened.append)
    model.forward = lambda x: "no tensor"
    model(batch())
    assert opened == []


def test_a_missing_value_may_pass_through_a_methods_first_modules(watching, seen):
    class Tabular(Stack):
        def predict(self, x, *, fill):
            x = self.clip(self.scale(x))
            return self.forward(x.nan_to_num() if fill else x)

    model = Tabular(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model.scale, model.clip = Apply(), nn.Hardtanh()
    watching(model)
    for _ in range(3):
        model.predict(batch(nan_rows=[0]), fill=True)
    assert seen == []
    with corrupted(model, "layers.1.weight"):
        model.predict(batch(nan_rows=[0]), fill=True)
    model.predict(batch(nan_rows=[0]), fill=False)
    assert [one.tensor for one in seen] == ["layers.1", "the input of scale"]


def test_a_counter_whose_name_ends_like_a_rotary_tables_may_be_reset(agent):
    model = net()
    model.register_buffer("expert_freqs", torch.zeros(4))
    with tap.watch(model) as watch:
        for step in range(6):
            model.expert_freqs.fill_(step % 3)
            model(batch())
            read_weights(watch)
    assert changed_weights(agent) == []
