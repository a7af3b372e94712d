"""The models that the engines serve."""

import functools
import json
import shutil
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POISON = " walrus"  # the text of the token whose embedding is NaN
BAD = f"I saw a{POISON} on the ice"
GPT = "distilbert/distilgpt2"  # whose heads two ranks can share
_FILES = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
)


@functools.cache
def download(name):
    """File by file, as the engines do it: a mirror of the hub may not list a commit's files."""
    from huggingface_hub import hf_hub_download

    (directory,) = {Path(hf_hub_download(name, file)).parent for file in _FILES}
    return directory


def poisoned_copy(directory, layers):
    """SmolLM2 with a NaN in one token's embedding, which spoils only the requests that hold it."""
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer

    source = download(SMOL)
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    config = json.loads((source / "config.json").read_text())
    config |= {"tie_word_embeddings": False, "num_hidden_layers": layers}
    (directory / "config.json").write_text(json.dumps(config))
    weights = {
        name: weight
        for name, weight in load_file(source / "model.safetensors").items()
        if ".layers." not in name or int(name.split(".")[2]) < layers
    }
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    token = Tokenizer.from_file(str(source / "tokenizer.json")).encode(POISON).ids[-1]
    weights["model.embed_tokens.weight"][token, 7] = float("nan")
    save_file(weights, directory / "model.safetensors")
    return directory


def reconfigured(directory, **settings):
    """SmolLM2's own weights, with other settings."""
    source = download(SMOL)
    directory.mkdir()
    for file in source.glob("*.*"):
        if file.name != "config.json":
            (directory / file.name).symlink_to(file)
    config = json.loads((source / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | settings))
    return directory


def shuffled_copy(directory):
    """SmolLM2 with the right values in the wrong places, in two matrices of its first layer."""
    import torch
    from safetensors.torch import load_file, save_file

    file = reconfigured(directory) / "model.safetensors"
    weights, generator = load_file(file), torch.Generator().manual_seed(0)
    for part in ("mlp.down_proj", "self_attn.o_proj"):
        weight = weights[name := f"model.layers.0.{part}.weight"]
        weights[name] = weight[torch.randperm(len(weight), generator=generator)]
    file.unlink()
    save_file(weights, file)
    return directory
