"""These tests run real engines, and only `make test-vllm` installs one."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

collect_ignore_glob = [] if os.environ.get("ENGINE_ENVIRONMENT") else ["test_vllm*"]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POISON = " walrus"  # the text of the token whose embedding is NaN


def download(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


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


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return poisoned_copy(tmp_path_factory.mktemp("models") / "small", layers=4)


@pytest.fixture(scope="module")
def collector():
    from tests.support.collector import running_collector

    with running_collector(config="heartbeat_seconds = 1") as running:
        yield running


@pytest.fixture(scope="module")
def serve(collector, tmp_path_factory):
    """Starts a server under a service's name. Those that still run are killed with the module."""
    from tests.engines.vllm_server import Server

    def start(service, model, *options, mode="1", env=(), **keywords):
        variables = {
            "TENSORTAP_VLLM": mode,
            "OTEL_SERVICE_NAME": service,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collector.grpc}",
            **dict(env),
        }
        directory = tmp_path_factory.mktemp(service) / "server"
        server = Server(directory, model, *options, env=variables, **keywords)
        servers.callback(server.close)
        return server

    with contextlib.ExitStack() as servers:
        yield start
