"""Checksums of what is no parameter: damage is reported, and a model's own state never is."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tensortap as tap
from tests.tensors.models import WIDTH, changed_weights, described, flip, net
from tests.tensors.test_weights import _every_step_reads_all, checksums, run  # noqa: F401


def holding(name, **options):
    model = net()
    for block in model.blocks:
        block.register_buffer(name, torch.arange(1.0, 9), **options)
    return model


@pytest.mark.parametrize("name", ["inv_freq", "cos_sin_cache", "positions"])
@pytest.mark.parametrize("in_place", [True, False])
def test_constants_that_turn_zero_are_one_error(agent, name, in_place):
    model = holding(name, persistent=False)
    with tap.watch(model) as watch:
        run(model)
        assert checksums(watch)[f"blocks.0.{name}"]
        for block in model.blocks:
            getattr(block, name).zero_() if in_place else setattr(block, name, torch.zeros(8))
        run(model, 6)
        assert checksums(watch)[f"blocks.0.{name}"] == 0
    assert changed_weights(agent) == [f"blocks.0.{name}"]
    assert agent.logs[0].body.string_value == f"Buffer blocks.0.{name} of Net turned zero"


def test_an_update_that_loses_the_rotary_tables_is_reported(agent):
    model = holding("inv_freq")
    with tap.watch(model) as watch, watch.updating():
        model.blocks[1].inv_freq.zero_()
    assert changed_weights(agent) == ["blocks.1.inv_freq"]


def test_damage_after_a_reload_is_reported_in_another_buffer_too(agent):
    model = holding("inv_freq")
    with tap.watch(model) as watch:
        for block in model.blocks[:2]:
            run(model)
            block.inv_freq.zero_()
            run(model, 6)
            with watch.updating():
                block.inv_freq.copy_(torch.arange(1.0, 9))
    assert changed_weights(agent) == ["blocks.0.inv_freq", "blocks.1.inv_freq"]


def test_a_switch_may_be_turned_off(agent):
    model = net()
    model.register_buffer("enabled", torch.tensor(True))
    with tap.watch(model):
        run(model)
        model.enabled.fill_(False)
        run(model, 6)
    assert changed_weights(agent) == []


CHANGES = {
    "counter": lambda buffer, step: buffer.add_(1),
    "reset now and then": lambda buffer, step: buffer.fill_(step // 4 % 2),
    "rarely written": lambda buffer, step: step == 6 and buffer.data.mul_(2),
    "briefly zero": lambda buffer, step: step in (6, 7) and buffer.data.fill_(step - 6),
    "rewritten alike": lambda buffer, step: buffer.mul_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_state_raises_nothing_and_is_not_compared(agent, change):
    model = holding("memory")
    with tap.watch(model) as watch, tap.watch(net()) as without:
        for step in range(12):
            for block in model.blocks:
                CHANGES[change](block.memory, step)
            run(model, 1)
        assert described(watch).weights == described(without).weights
    assert changed_weights(agent) == []


@pytest.mark.parametrize("kind", ["dynamic", "longrope", "default"])
def test_long_prompts_raise_nothing_and_only_fixed_rotary_tables_must_keep_their_bits(agent, kind):
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": kind, "rope_theta": 1e4}
    if kind != "default":
        rope["factor"] = 2.0
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        rope["original_max_position_embeddings"] = 8
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, max_position_embeddings=16, rope_parameters=rope
    )
    model = transformers.LlamaModel(config).eval()
    with tap.watch(model) as watch, torch.no_grad():
        for length in (4, 4, 4, 30, 40, 4, 50):
            model(torch.ones(1, length, dtype=torch.long))
        assert changed_weights(agent) == []
        assert ("rotary_emb.inv_freq" in checksums(watch)) == (kind == "default")
        flip(model.rotary_emb.inv_freq)
        model(torch.ones(1, 50, dtype=torch.long))
    assert changed_weights(agent) == ["rotary_emb.inv_freq"] * (kind == "default")


@pytest.mark.parametrize("learns", ["never", "always", "between readings"])
def test_running_statistics_are_weights_unless_they_learn(agent, learns):
    model = nn.Sequential(nn.BatchNorm1d(WIDTH)).train(learns == "always")
    with tap.watch(model) as watch:
        if learns == "between readings":
            model[0].train().forward(torch.randn(4, WIDTH))
            model.eval()
        run(model)
        flip(model[0].running_var)
        run(model)
        assert described(watch).weights.digest
        assert watch._runner.checksums.check().reason == ""
    assert changed_weights(agent) == ["0.running_var"] * (learns == "never")


def test_a_quantisers_tensors_are_weights_wherever_it_keeps_them(agent):
    model = net()
    nested = SimpleNamespace(absmax=torch.rand(2), code=torch.rand(256))
    model.stem.weight.quant_state = SimpleNamespace(absmax=torch.rand(16), state2=nested)
    model.head.weight.SCB = torch.rand(5)
    model.blocks[0].register_buffer("qweight", torch.ones(4, dtype=torch.int32))
    with tap.watch(model) as watch, tap.watch(net()) as plain:
        before = described(watch).weights
        assert before.layout == described(plain).weights.layout
        model.head.state, model.head.weight.SCB = SimpleNamespace(SCB=model.head.weight.SCB), None
        run(model)
        assert described(watch).weights == before
        for tensor in (nested.absmax, model.blocks[0].qweight, model.head.state.SCB):
            flip(tensor)
        run(model)
    assert changed_weights(agent) == ["stem.weight.state2.absmax", "blocks.0.qweight", "head.SCB"]
