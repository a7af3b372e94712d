"""Pretrained models: no false alarm when healthy, and the right layer when broken."""

import itertools
import math

import pytest
import torch
import transformers
from sklearn.datasets import load_sample_images

import tensortap as tap
from tensortap.tensors.canary.text import TEXT
from tensortap_proto import attributes as names
from tensortap_proto.canaries import read_runs
from tests.tensors import resnet
from tests.tensors.models import anomalies, corrupted, described, summaries, titles

TEXTS = [
    "Hi",
    "The harbour froze early that year, and the boats stayed in until March.",
    "def mean(xs):\n    return sum(xs) / len(xs)",
    "translate English to German: The train leaves at nine.",
    "3.14159 2.71828 1.41421 " * 8,
    "Übermorgen fährt sie nach 東京 🚄",
    "!!!!!!!!!!!!!!!!!!!!!!!!",
    "summarize: " + "The committee met again and again decided nothing. " * 12,
]
GPT2, T5 = "distilbert/distilgpt2", "google-t5/t5-small"


def load(name, **options):
    kind = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = kind.from_pretrained(name, **options).eval()

    def generate(texts, tokens=4, **more):
        inputs = tokenizer(texts, return_tensors="pt", padding=True)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(**inputs, **lengths, pad_token_id=tokenizer.pad_token_id, **more)

    return model, generate


@pytest.fixture(scope="module")
def gpt2():
    return load(GPT2)


@pytest.mark.parametrize("name", [GPT2, T5])
@pytest.mark.parametrize(("attention", "leaves"), [("sdpa", False), ("eager", True)])
def test_healthy_language_models_raise_no_alarm(agent, name, attention, leaves):
    torch.manual_seed(0)
    model, generate = load(name, attn_implementation=attention)
    sampling = {"do_sample": True, "top_k": 50, "output_scores": True}
    with tap.watch(model, leaves=leaves, window=900), torch.inference_mode():
        generate(TEXTS[:1], tokens=18)  # the narrowest history first
        for texts in (TEXTS[1:4], TEXTS[4:]):
            for scores in generate(texts, return_dict_in_generate=True, **sampling).scores:
                tap.observe("scores", scores)
    assert titles(agent) == []
    (window,) = (found for found in summaries(agent) if names.MODEL_NAME in found.attributes)
    blocks = ["encoder.block.5", "decoder.block.0"] if name == T5 else ["transformer.h.5"]
    assert {*blocks, "output.logits"} <= set(window.tensors)
    assert tap.counters() == {}


def test_resnet18_is_quiet_on_real_photographs_and_named_when_broken(agent):
    model = resnet.pretrained()
    photos = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    corners = itertools.product(range(0, 300, 140), range(0, 500, 240))
    crops = [photo[:, y : y + 128, x : x + 128] for y, x in corners for photo in photos]
    grey, white, noise = torch.full((3, 64, 64), 0.45), torch.ones(3, 64, 64), torch.rand(3, 64, 64)
    with tap.watch(model), torch.inference_mode():
        for image in [grey] * 16 + crops + [white, noise, photos[1][:, ::2, ::2]]:
            model((image[None] - 0.45) / 0.225)
        assert titles(agent) == []
        with corrupted(model, "layer3.1.conv2.weight"):
            model(noise[None])
            model(noise[None])
    assert titles(agent) == ["NaN in layer3.1", "NaN in layer3.1.conv2"]


@pytest.mark.parametrize(
    ("value", "what"),
    [
        (math.nan, "NaN"),
        (math.inf, "Inf"),
        (1e30, "NaN in transformer.h.4, after exploding values"),
    ],
)
def test_a_corrupted_gpt2_weight_is_named(agent, gpt2, value, what):
    model, generate = gpt2
    with tap.watch(model), corrupted(model, "transformer.h.3.mlp.c_fc.weight", value):
        generate(TEXTS[1:2], tokens=3)
    assert titles(agent)[1:] == [f"{what} in transformer.h.3.mlp.c_fc"] * 2
    assert {a.attributes[names.ANOMALY_BLOCK] for a in anomalies(agent)} == {"transformer.h.3"}


def test_a_llama_with_a_huge_weight_is_named_though_its_logits_are_finite(agent):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=4, vocab_size=100, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    with tap.watch(model), corrupted(model, "model.layers.2.mlp.up_proj.weight", 1e30):
        for _ in range(2):
            assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
    assert titles(agent)[-1] == "Exploding values in model.layers.2.mlp.up_proj"


def test_a_nan_that_lives_on_in_the_cache_stays_with_its_first_layer(agent, gpt2):
    def once(module, arguments, output):
        handle.remove()
        output[1, 0, 0] = math.nan

    model, generate = gpt2
    handle = model.transformer.h[1].mlp.register_forward_hook(once)
    with tap.watch(model):
        generate(TEXTS[:2], tokens=3)
        with corrupted(model, "transformer.h.4.mlp.c_fc.weight"):
            generate(TEXTS[:2], tokens=1)
    assert titles(agent) == ["NaN in transformer.h.1"] * 3 + ["NaN in transformer.h.4"]
    assert anomalies(agent)[2].attributes[names.ANOMALY_ROWS] == [1]


def test_a_broken_encoder_is_not_blamed_on_the_decoder(agent):
    model, generate = load(T5)
    leaf = "encoder.block.2.layer.1.DenseReluDense.wi"
    with tap.watch(model), corrupted(model, f"{leaf}.weight"):
        generate(TEXTS[:1], tokens=2)
        generate(TEXTS[:1], tokens=2)
    assert {a.attributes[names.ANOMALY_BLOCK] for a in anomalies(agent)} == {"encoder.block.2"}
    assert titles(agent)[-1] == f"NaN in {leaf}"


@pytest.mark.slow
def test_gpt2_compiles_to_one_graph_with_its_probes(agent, gpt2):
    model, _ = gpt2
    torch.compiler.reset()
    graphs, tokens = [], torch.tensor([[5, 6, 7]])
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with tap.watch(model), torch.inference_mode():
        compiled(tokens, use_cache=False)
        with corrupted(model, "transformer.h.3.mlp.c_fc.weight"):
            compiled(tokens, use_cache=False)
            compiled(tokens, use_cache=False)
    assert len(graphs) == 1
    assert titles(agent) == ["NaN in transformer.h.3"] * 2


def test_the_built_in_canary_has_the_models_own_loss_and_compiles_nothing(agent, gpt2, monkeypatch):
    model, graphs = gpt2[0], []
    block = model.transformer.h[0]
    compiled = torch.compile(block.forward, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(block, "forward", compiled)
    with tap.watch(model, canary=True, checksums=False) as watch:
        canary = described(watch).canary
    monkeypatch.undo()
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(GPT2).encode(TEXT)[:32]])
    run = read_runs(canary)[0]
    assert run.loss == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
    assert (canary.vocabulary, len(run.sketches), graphs) == (50257, 7, [])
