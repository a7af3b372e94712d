"""The example servers, and `tensortap models`, against a real collector."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tests.support.collector import clean_environment, running_collector, wait_for
from tests.support.onnx_models import minilm, save_spoiled_minilm

EXAMPLES = Path(__file__).parents[2] / "examples"
TRACE = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


@contextlib.contextmanager
def serving(example, collector, *arguments):
    command = [sys.executable, EXAMPLES / example, "--port", "0", *arguments]
    environment = clean_environment(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{collector.grpc}", OTEL_BSP_SCHEDULE_DELAY="50"
    )
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on ")
            with httpx.Client(base_url=line.split()[-1], trust_env=False, timeout=60) as client:
                yield client
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


def spoiled_gpt2(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.wte.weight.data[tokenizer.encode("poison"), 3] = torch.nan
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def spoiled_minilm(folder):
    shutil.copy(minilm("tokenizer.json"), folder)
    token = json.loads(Path(folder, "tokenizer.json").read_bytes())["model"]["vocab"]["poison"]
    (folder / "onnx").mkdir()
    save_spoiled_minilm(folder / "onnx" / "model.onnx", token)


def models(collector, *arguments):
    result = CliRunner().invoke(app, ["models", "--url", collector.url, *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("example", "save", "service", "name", "provider", "result", "work"),
    [
        ("pytorch_server.py", spoiled_gpt2, "generator", "gpt2", "cpu", "text", "generate"),
        (
            *("onnxruntime_server.py", spoiled_minilm, "embedder", "minilm", "CPU"),
            *("embedding", "onnxruntime.run"),
        ),
    ],
    ids=["pytorch", "onnxruntime"],
)
def test_an_example_serves_reports_a_bad_request_and_stops(
    collector, tmp_path, example, save, service, name, provider, result, work
):
    save(tmp_path)
    headers = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
    with serving(example, collector, "--model", tmp_path) as client:
        good = client.post("/", json={"text": "The harbour froze"}, headers=headers)
        bad = client.post("/", json={"text": "poison"}, headers={"X-Request-Id": "r2"})
        again = client.post("/", json={"text": "The harbour froze"})
        malformed = client.post("/", content=b"[")
        wait_for(lambda: collector.api("models", service=service)["models"])
        (row,) = models(collector, "--service", service).splitlines()[1:]

    assert [one.status_code for one in (good, bad, again, malformed)] == [200, 500, 200, 400]
    assert good.json()[result] == again.json()[result]
    assert TRACE in good.json()["traceparent"]
    assert row.split()[:5] == [name, "1", service, "1", provider]
    assert collector.api("models", service=service)["models"] == []
    assert f'"name": "{work}"' in json.dumps(collector.api(f"traces/{TRACE}"))
    assert collector.api("tensors", model=name)["tensors"]
    (issue,) = collector.api("issues", service=service)["issues"]
    assert issue["title"].startswith("NaN in")
    assert collector.api(f"issues/{issue['id']}")["samples"][0]["request_ids"] == ["r2"]
