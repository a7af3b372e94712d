"""Every Python example runs, against an agent that sends to memory."""

import pytest

import tensortap as tap
from tensortap import testing
from tensortap.integrations.process.logging import integration
from tests.docs import scenes
from tests.docs.pages import ROOT, examples

README = ROOT / "README.md"
EXAMPLES = [each for each in examples("python") if each.page != README]
# By a word in the example.
SCENES = {"taptrt": scenes.with_tensorrt, "model.onnx": scenes.with_onnxruntime}


@pytest.fixture
def telemetry(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(integration, "chosen", None)  # An example turns capturing off.
    watches, watch = [], tap.watch

    def remembered(*arguments, **options):
        watches.append(watch(*arguments, **options))
        return watches[-1]

    monkeypatch.setattr(tap, "watch", remembered)
    with testing.record() as recorded:
        yield recorded
        for each in watches:
            each.close()
        for model in tap.models.loaded():
            tap.models.unload(model.name, model.version)


def run(example, names):
    # Padded, so that a traceback has the page's own line numbers.
    exec(compile("\n" * example.line + example.source, str(example.page), "exec"), names)
    for name in [name for name in names if name.startswith("test_")]:
        names[name]()


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_the_example_runs(example, telemetry, monkeypatch):
    names = {"tap": tap, "pytest": pytest, "testing": testing}
    fitting = (scene for word, scene in SCENES.items() if word in example.source)
    names |= next(fitting, scenes.with_pytorch)(monkeypatch)
    if "watch." in example.source and "tap.watch(" not in example.source:
        names["watch"] = tap.watch(names.get("session") or names["model"])
    run(example, names)
    assert tap.flush(20)
    assert telemetry.anomalies == []
    assert [name for name in tap.counters() if name.startswith(("tensors.", "captures."))] == []


def test_the_readmes_example_runs_as_it_is_and_names_the_promised_layer(telemetry):
    (example,) = (each for each in examples("python") if each.page == README)
    run(example, {})
    assert tap.flush(20)
    anomaly = telemetry.anomalies[-1]
    assert f'"{anomaly.title}"' in README.read_text(encoding="utf-8")
    assert list(anomaly.request_ids) == ["hello"]
