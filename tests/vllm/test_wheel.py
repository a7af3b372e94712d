"""Holds what the plugin relies on to the source of a real vLLM wheel: `make vllm-check`."""

import ast
import functools
import inspect
import os
import zipfile

import pytest

WHEEL = os.environ.get("VLLM_WHEEL")
pytestmark = pytest.mark.skipif(not WHEEL, reason="set VLLM_WHEEL, or run make vllm-check")

WRAPPER = "v1/worker/worker_base.py:WorkerWrapperBase"
WORKER = "v1/worker/gpu_worker.py:Worker"
RUNNER = "v1/worker/gpu/model_runner.py:GPUModelRunner"
MODEL_STATE = "v1/worker/gpu/model_states/interface.py:ModelState"
RESOURCES = "v1/engine/core_client.py:BackgroundResources"

# What is wrapped or called, with the leading parameters that the plugin takes.
METHODS = {
    f"{WRAPPER}.init_device": [],
    f"{WORKER}.load_model": [],
    f"{WORKER}.get_model": [],
    f"{WORKER}.determine_available_memory": [],
    f"{WORKER}.compile_or_warm_up_model": [],
    f"{WORKER}.execute_model": ["scheduler_output"],
    f"{WORKER}.sample_tokens": [],
    f"{WORKER}.shutdown": [],
    f"{WORKER}.sleep": [],
    f"{WORKER}.discard": [],
    f"{WORKER}.checkpoint_prepare": [],
    f"{WORKER}.reset_weights": [],
    f"{WORKER}.reload_weights": [],
    f"{WORKER}.start_weight_update": [],
    f"{WORKER}.start_draft_weight_update": [],
    f"{WORKER}.has_incomplete_weight_update": [],
    f"{RUNNER}._dummy_run": [],
    f"{RUNNER}.capture_model": [],
    f"{RUNNER}.prepare_inputs": [],
    f"{RUNNER}.sample": ["hidden_states", "input_batch"],
    f"{RUNNER}.pool": [],
    f"{MODEL_STATE}.compute_sample_logits": [],
    f"{RESOURCES}.validate_alive": [],
    "model_executor/models/interfaces.py:SupportsMultiModal.get_language_model": [],
    "v1/engine/exceptions.py:EngineDeadError.__init__": [],
}
ATTRIBUTES = {
    WRAPPER: "worker",
    "v1/worker/worker_base.py:WorkerBase": "vllm_config rank device",
    WORKER: "model_runner",
    RUNNER: "model_state batch_sharder adaptive_verification execute_model_state",
    "v1/worker/gpu/model_runner.py:ExecuteModelState": "input_batch hidden_states",
    "v1/worker/gpu/input_batch.py:InputBatch": (
        "req_ids num_tokens num_draft_tokens query_start_loc_np"
    ),
    "v1/core/sched/output.py:SchedulerOutput": "num_scheduled_tokens scheduled_new_reqs",
    "v1/core/sched/output.py:NewRequestData": "req_id",
    "config/vllm.py:VllmConfig": "model_config parallel_config offload_config",
    "config/offload.py:OffloadConfig": "prefetch",
    "config/offload.py:PrefetchOffloadConfig": "offload_group_size",
    "config/model.py:ModelConfig": "served_model_name revision",
    "config/parallel.py:ParallelConfig": (
        "use_ubatching use_sequence_parallel_moe prefill_context_parallel_size enable_eplb "
        "tensor_parallel_size pipeline_parallel_size data_parallel_size data_parallel_rank"
    ),
}
# A wrapper on an instance works only if vLLM calls through that instance.
FRAGMENTS = [
    ("plugins/__init__.py", "vllm.general_plugins"),
    ("model_executor/models/registry.py:_run", "load_general_plugins()"),
    ("model_executor/models/registry.py", "'-m', 'vllm.model_executor.models.registry'"),
    (f"{WRAPPER}.init_worker", "load_general_plugins()"),
    (f"{WRAPPER}.execute_model", "self.worker.execute_model("),
    (f"{WRAPPER}.__getattr__", "getattr(self.worker, attr)"),
    ("v1/executor/multiproc_executor.py", "self.worker.init_device()"),
    ("v1/executor/uniproc_executor.py", "self.driver_worker.init_device()"),
    (f"{WORKER}.init_device", "self._init_workspace_and_model_runner()"),
    (f"{WORKER}.execute_model", "self.model_runner.pool()"),
    (f"{WORKER}.execute_dummy_batch", "self.model_runner._dummy_run("),
    (f"{RUNNER}.execute_model", "input_batch = self.prepare_inputs("),
    (f"{RUNNER}.load_model", "self.model_state = "),
    (f"{RUNNER}.sample_tokens", "self.sample(hidden_states, input_batch"),
    (f"{RUNNER}.sample", "logits = self.model_state.compute_sample_logits("),
    (f"{RESOURCES}.validate_alive", "raise EngineDeadError"),
    ("v1/engine/core_client.py", "resources.validate_alive(frames)"),
    ("logger.py:init_logger", "logging.getLogger(name)"),
    ("envs.py", "'VLLM_DISABLE_COMPILE_CACHE':"),
    ("envs.py", "'VLLM_DISABLE_REQUEST_ID_RANDOMIZATION':"),
    ("compilation/decorators.py", "if not envs.VLLM_DISABLE_COMPILE_CACHE:"),
    ("compilation/compiler_interface.py", "not envs.VLLM_DISABLE_COMPILE_CACHE"),
    ("v1/engine/input_processor.py", "{request.external_req_id}-{random_uuid():.8}"),
    ("utils/__init__.py:random_uuid", "x}"),
    ("v1/engine/parallel_sampling.py", "{index}_{self.request_id}"),
]


@functools.cache
def parse(path):
    with zipfile.ZipFile(WHEEL) as wheel:
        return ast.parse(wheel.read(f"vllm/{path}"))


def find(place):
    path, _, dotted = place.partition(":")
    node = parse(path)
    for name in filter(None, dotted.split(".")):
        matches = [child for child in node.body if getattr(child, "name", None) == name]
        assert matches, f"vLLM has no {place}"
        node = matches[-1]
    return node


def parameters(function):
    return [one.arg for one in function.args.args if one.arg != "self"]


def members(definition):
    for node in definition.body:
        if isinstance(node, ast.AnnAssign):
            yield node.target.id
        elif isinstance(node, ast.FunctionDef):
            yield node.name
    for node in ast.walk(definition):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and ast.unparse(node.value) == "self":
            yield node.attr


@pytest.mark.parametrize("place", METHODS)
def test_a_patched_method_exists_with_the_parameters_that_are_read(place):
    function = find(place)
    assert type(function) is ast.FunctionDef
    assert parameters(function)[: len(METHODS[place])] == METHODS[place]


@pytest.mark.parametrize("place", ATTRIBUTES)
def test_an_attribute_that_is_read_exists(place):
    assert set(ATTRIBUTES[place].split()) <= set(members(find(place)))


@pytest.mark.parametrize(("place", "fragment"), FRAGMENTS)
def test_vllm_works_as_the_plugin_assumes(place, fragment):
    assert fragment in ast.unparse(find(place))


def test_the_messages_that_the_plugin_knows_are_vllms():
    from tensortap.integrations.vllm import fatal

    paths = [name.removeprefix("vllm.").replace(".", "/") + ".py" for name in fatal.LOGGERS]
    sources = [ast.unparse(parse(path)) for path in paths]
    assert all("logger = init_logger(__name__)" in source for source in sources)
    for start in (*fatal.FATAL, *fatal.SEQUELS):
        assert any(quote + start in source for source in sources for quote in "'\""), start


@pytest.mark.parametrize("place", [WRAPPER, WORKER, RUNNER, MODEL_STATE, RESOURCES])
def test_the_stand_in_has_only_methods_and_parameters_that_vllm_has(place):
    from tests.vllm import standin

    for name, method in vars(getattr(standin, place.partition(":")[2])).items():
        if inspect.isfunction(method) and name != "__init__":
            own = inspect.signature(method).parameters.values()
            positional = [one.name for one in own if one.kind == one.POSITIONAL_OR_KEYWORD][1:]
            assert parameters(find(f"{place}.{name}"))[: len(positional)] == positional


def test_every_name_that_the_plugin_wraps_is_checked_here(enable, monkeypatch):
    from tensortap.integrations.vllm.patching import Feature
    from tests.vllm.standin import Engine

    wrapped, wrap = set(), Feature.wrap

    def note(self, owner, name, **callbacks):
        wrapped.add(name)
        wrap(self, owner, name, **callbacks)

    monkeypatch.setattr(Feature, "wrap", note)
    enable("layers")
    Engine()
    checked = {place.replace(":", ".").rpartition(".")[2] for place in METHODS}
    called = {"get_model", "get_language_model", "has_incomplete_weight_update"}
    assert wrapped == checked - called - {"init_device", "__init__"}
