import logging
import os
import signal
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tensortap as tap
from tensortap._core import checks
from tensortap.engines import vllm as plugin
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check
from tests.support.otlp_sink import attributes
from tests.vllm import standin
from tests.vllm.standin import Engine
from tests.vllm.test_probes import HEALTHY, POISONED, anomalies

ROOT = Path(__file__).parents[2]
core_log = logging.getLogger("vllm.v1.engine.core")
worker_log = logging.getLogger("vllm.v1.executor.multiproc_executor")


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True, timeout=120
    )


def counted(sink):
    """The errors that a collector would count."""
    found = [attributes(log) for log in sink.logs if log.severity_number >= 17]
    found += [attributes(e) for s in sink.spans for e in s.events if e.name == "exception"]
    return [one for one in found if not one.get(names.ERROR_ECHO)]


def own_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "tensortap"]


def test_the_entry_point_is_declared():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    target = groups["vllm.general_plugins"]["tensortap"]
    assert EntryPoint("tensortap", target, "vllm.general_plugins").load() is plugin.register


@pytest.mark.parametrize("value", ["", "0"])
def test_unless_enabled_it_imports_nothing_heavy_and_starts_nothing(value):
    code = """
import sys, threading
from tensortap.engines.vllm import register
register()
heavy = {"grpc", "numpy", "torch", "vllm", "tensortap.engines.vllm.plugin"}
print(heavy & set(sys.modules), threading.active_count())
"""
    result = python(code, TENSORTAP_VLLM=value)
    assert (result.stdout, result.stderr) == ("set() 1\n", "")


@pytest.mark.parametrize("variable", ["TENSORTAP_VLLM", "TENSORTAP_LOG_LEVEL"])
def test_a_bad_setting_is_named_and_leaves_vllm_alone(enable, monkeypatch, caplog, variable):
    monkeypatch.setenv(variable, "loud")
    enable(os.environ.get("TENSORTAP_VLLM", "layers"))
    assert "execute_model" not in vars(Engine().worker.worker)
    assert os.environ["VLLM_DISABLE_COMPILE_CACHE"] == "0"
    (warning,) = own_warnings(caplog)
    assert variable in warning


def test_the_process_that_inspects_a_model_class_starts_no_agent(enable, monkeypatch):
    spec = SimpleNamespace(name="vllm.model_executor.models.registry")
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", spec)
    sink = enable()
    core_log.error("unheard")
    assert tap.flush()
    assert sink.requests == []


def test_a_step_is_one_trace_however_often_the_plugin_is_loaded(enable):
    enable()
    sink = enable()
    engine = Engine()
    engine.step({"old": [5, 6]})
    engine.step({})
    engine.step({"old": [7], "new": [5, 6, 7]})
    assert tap.flush()

    _, step = sink.named("vllm.step")
    children = [span.name for span in sink.spans if span.parent_span_id == step.span_id]
    assert children == ["vllm.execute_model", "vllm.sample_tokens"]
    expected = {
        names.STEP_REQUESTS: 2,
        names.STEP_TOKENS: 4,
        names.STEP_NEW_REQUEST_IDS: ["new"],
        names.MODEL_NAME: "tiny",
        names.MODEL_VERSION: "v2",
    }
    assert attributes(step).items() >= expected.items()
    assert (sink.resources[-1][names.SERVICE_NAME], sink.resources[-1][names.RANK]) == ("vllm", 3)
    assert os.environ["VLLM_DISABLE_COMPILE_CACHE"] == "0"


def test_a_worker_names_its_own_gpu_and_keeps_the_users_service_name(enable, monkeypatch):
    def init_device(self):
        self.device = torch.device("cuda:1")
        self.model_runner = standin.GPUModelRunner(self.vllm_config)

    def properties(device):
        return SimpleNamespace(uuid=f"0000-{device.index}", name="H100")

    monkeypatch.setattr(standin.Worker, "init_device", init_device)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    sink = enable()
    Engine().step(HEALTHY)
    assert tap.flush()
    resource = sink.resources[-1]
    assert (resource[names.SERVICE_NAME], resource[names.GPU_ID]) == ("chat", "GPU-0000-1")


def test_an_agent_that_the_program_started_is_kept(enable, sink):
    tap.init(service="mine", endpoint=sink.endpoint)
    enable()
    Engine().step(HEALTHY)
    assert tap.flush()
    assert {resource[names.SERVICE_NAME] for resource in sink.resources} == {"mine"}
    assert sink.span("vllm.step")


def test_logs_arrive_once_although_vllm_configures_logging_again(enable):
    sink = enable()
    standin.configure_logging()
    Engine()
    core_log.warning("preempted %d requests", 3)
    core_log.info("below the threshold")
    assert tap.flush()
    (log,) = sink.logs
    assert log.body.string_value == "preempted 3 requests"
    assert attributes(log)[names.CATEGORY] == "vllm.v1.engine.core"


@pytest.mark.parametrize("mode", ["1", "layers"])
def test_a_failed_step_raises_unchanged_and_counts_once_with_its_requests(enable, mode):
    sink = enable(mode)
    engine = Engine()
    try:
        engine.step({"a": [5], "b": [standin.VOCABULARY]})
    except IndexError:
        worker_log.exception("WorkerProc hit an exception.")
    (error,) = counted(sink)  # with no flush of ours
    assert (error[names.EXCEPTION_TYPE], error[names.REQUEST_ID]) == ("IndexError", ["a", "b"])
    assert sink.span("vllm.step").status.code == 2

    engine.step(POISONED)
    assert anomalies(sink)[0][names.ANOMALY_REQUEST_IDS] == ["prefill"]


def test_a_fatal_error_arrives_although_the_process_is_killed_at_once(sink):
    code = """
import logging, os, signal
from tensortap.engines.vllm import register
register()
try:
    raise MemoryError("no room for the KV cache")
except MemoryError:
    logging.getLogger("vllm.v1.engine.core").exception("EngineCore failed to start.")
os.kill(os.getpid(), signal.SIGKILL)
"""
    endpoint = f"http://{sink.endpoint}"
    result = python(code, TENSORTAP_VLLM="1", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    assert result.returncode == -signal.SIGKILL
    assert [one[names.EXCEPTION_MESSAGE] for one in counted(sink)] == ["no room for the KV cache"]


def log_engine_dead():
    try:
        raise sys.modules["vllm.v1.engine.exceptions"].EngineDeadError
    except Exception:
        logging.getLogger("vllm.v1.engine.async_llm").exception("AsyncLLM output_handler failed.")


def test_what_other_processes_say_of_a_workers_failure_is_stored_but_not_counted(enable):
    sink = enable()
    logging.getLogger("vllm.logging_utils.dump_input").error("Dumping scheduler stats: %s", 1)
    try:
        raise RuntimeError("Worker failed with error 'out of memory', please check the stack")
    except RuntimeError:
        core_log.exception("EngineCore encountered a fatal error.")
    resources = sys.modules["vllm.v1.engine.core_client"].BackgroundResources()
    with pytest.raises(sys.modules["vllm.v1.engine.exceptions"].EngineDeadError):
        resources.validate_alive([b"ENGINE_CORE_DEAD"])
    log_engine_dead()
    assert tap.flush()
    assert (len(sink.logs), counted(sink)) == (3, [])


def test_a_core_that_died_without_a_word_is_counted(enable):
    sink = enable()
    log_engine_dead()
    assert tap.flush()
    assert len(counted(sink)) == 1


def test_on_the_old_model_runner_probes_are_unavailable_and_steps_go_on(enable, monkeypatch):
    monkeypatch.setattr(standin.GPUModelRunner, "__module__", "vllm.v1.worker.gpu_model_runner")
    sink = enable("layers")
    Engine().step(POISONED)
    assert tap.flush()
    states = {one.name: one.state for one in checks.with_noted([])}
    assert states == {"steps": Check.ON} | dict.fromkeys(
        ["probes", "logits", "layers"], Check.UNAVAILABLE
    )
    assert sink.span("vllm.step")


def rename(monkeypatch, name):
    """Rename something throughout the stand-in, as a new release of vLLM might."""
    source = Path(standin.__file__).read_text().replace(name, f"{name}_v2")
    renamed = {"__name__": standin.__name__}
    exec(compile(source, standin.__file__, "exec"), renamed)
    for module_name, module in renamed["modules"]().items():
        monkeypatch.setitem(sys.modules, module_name, module)
    return renamed["Engine"]


@pytest.mark.parametrize(
    ("name", "spans", "tensor", "request_ids"),
    [
        ("compute_sample_logits", True, "model.layers.1", ["prefill"]),
        ("batch_sharder", True, "model.layers.1", ["prefill"]),
        ("scheduled_new_reqs", True, "model.layers.1", ["prefill"]),
        ("served_model_name", True, "model.layers.1", ["prefill"]),
        ("validate_alive", True, "model.layers.1", ["prefill"]),
        ("num_scheduled_tokens", True, "model.layers.1", ["prefill"]),
        ("prepare_inputs", True, "hidden_states", ["prefill"]),
        ("_dummy_run", True, "hidden_states", ["prefill"]),
        ("use_ubatching", True, "hidden_states", ["prefill"]),
        ("query_start_loc_np", True, "model.layers.1", ["decode-1", "decode-2", "prefill"]),
        ("num_tokens", True, None, None),
        ("model_runner", True, None, None),
        ("WorkerWrapperBase", False, None, None),
    ],
)
def test_a_name_that_vllm_changed_is_one_warning_and_the_rest_works(
    enable, monkeypatch, caplog, name, spans, tensor, request_ids
):
    expected = Engine().step(HEALTHY)
    renamed = rename(monkeypatch, name)
    sink = enable("layers")
    engine = renamed()
    assert engine.step(HEALTHY) == engine.step(HEALTHY) == expected
    engine.step(POISONED)
    engine.worker.shutdown()

    found = [(one[names.ANOMALY_TENSOR], one[names.ANOMALY_REQUEST_IDS]) for one in anomalies(sink)]
    assert found == ([(tensor, request_ids)] if tensor else [])
    assert len(sink.named("vllm.step")) == 3 * spans
    (warning,) = own_warnings(caplog)
    assert name in warning
