import dataclasses
import enum
import sys
import types

import pytest

import tensortap as tap
from tensortap._core import configuration
from tensortap._core.configuration import flatten
from tensortap.fleet.configuration import Configurations
from tensortap_proto.fleet_pb2 import Heartbeat, HeartbeatReply, Model

Backend = enum.Enum("Backend", {"FLASH_ATTN": "some.module.Class"})


def described(reporter=None, *models):
    heartbeat = Heartbeat(models=[Model(name=name) for name in models])
    (reporter or Configurations()).describe(heartbeat, sent=())
    return dict((heartbeat.models[0] if models else heartbeat).configuration.settings)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("enforce_eager", True, "True"),
        ("max_num_batched_tokens", 8192, "8192"),
        ("num_key_value_heads", 8, "8"),
        ("max_lora_rank", 16, "16"),
        ("eos_token_id", 2, "2"),
        ("rope_theta", 10000.0, "10000"),
        ("rope_local_base_freq", 10000.0, "10000"),
        ("num_local_experts", 8, "8"),
        ("kv_cache_dtype", "fp8_e4m3", "fp8_e4m3"),
        ("backend", Backend.FLASH_ATTN, "FLASH_ATTN"),
        ("architectures", ["Qwen2ForCausalLM"], "Qwen2ForCausalLM"),
        ("quantization", None, "None"),
        ("chat_template", "{{ messages }}", "(set)"),
        ("never_seen", "hunter2", "(set)"),
        ("never_seen", 8210347561234, "(set)"),
        ("never_seen", [15496, 995], "(set)"),
        ("never_seen", {"tenant_acme": 1}, "(set)"),
        ("never_seen", b"bytes", "(set)"),
        ("storage_backend", "redis://user:pw@cache", "(set)"),
        ("storage_backend", "cache.example.com", "(set)"),
        ("storage_backend", "a3f9c2e17b4d8a60c5e2f1b7d9a4c8e3", "(set)"),
        ("load_format", "/home/ann/model", "(set)"),
        ("system_mode", "You are a helpful assistant", "(set)"),
    ],
)
def test_only_numbers_switches_and_choices_are_shown(name, value, shown):
    assert flatten("e", {name: value}) == {f"e.{name}": shown}


def test_credentials_and_what_differs_by_nature_are_left_out():
    names = (
        "api_key adminApiKey hf_token key watermark_key_b ssl_keyfile_password auth_mode pin"
        " port nccl_port host master_addr rank node_rank data_parallel_index base_gpu_id engine_id"
        " seed random_seed numa_node device model_path download_dir served_model_name"
        " num_gpu_blocks compilation_time data_parallel_size_local _private"
    )
    assert flatten("e", dict.fromkeys([*names.split(), "a user's words", 7], 1)) == {}


def test_dataclasses_are_opened_without_what_they_work_out():
    @dataclasses.dataclass
    class Cache:
        block_size: int = 16
        extra: dict = dataclasses.field(default_factory=lambda: {"inner": 1})
        capacity: int = dataclasses.field(default=4711, init=False)

    given = {"cache_config": Cache(), "lora_config": None, "mode": "fp8", "mode_config": None}
    assert flatten("e", given) == {
        "e.mode": "fp8",
        "e.mode_config": "None",
        "e.cache": "(set)",
        "e.cache.block_size": "16",
        "e.cache.extra": "(set)",
        "e.lora": "None",
    }


def test_a_process_reports_versions_and_switches_and_imports_nothing(monkeypatch):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            raise AssertionError("this would import it")

    library = types.ModuleType("flash_attn")
    library.__version__ = "2.8.3"
    given = {"VLLM_BATCH_INVARIANT": "true", "NCCL_ALGO": "Ring", "VLLM_API_KEY": "1"}
    given |= {"CUDA_VISIBLE_DEVICES": "0", "VLLM_DP_RANK": "1", "VLLM_NEW": "word", "OTHER": "1"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "flash_attn", library)
        patch.setitem(sys.modules, "xformers", Lazy("xformers"))
        before, found = set(sys.modules), described()
        assert set(sys.modules) == before
    assert (found["version.flash_attn"], found["version.python"][:2]) == ("2.8.3", "3.")
    assert {name: found[f"env.{name}"] for name in given if f"env.{name}" in found} == {
        "VLLM_BATCH_INVARIANT": "1",
        "NCCL_ALGO": "Ring",
        "VLLM_NEW": "(set)",  # or else a comparison would call it unset
    }


def test_a_torch_flag_is_followed_unless_it_comes_and_goes(monkeypatch):
    torch = pytest.importorskip("torch")
    reporter, seen = Configurations(), []
    for allowed in (False, True, False):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", allowed)
        seen.append(described(reporter).get("torch.cudnn_benchmark"))
    assert seen == ["False", "True", None]
    found = described()
    assert (found["version.torch"], found["torch.matmul_tf32"]) == (torch.__version__, "False")
    assert not torch.cuda.is_initialized()


def test_a_watched_module_reports_how_it_is_now_and_after_its_watch_has_closed():
    torch = pytest.importorskip("torch")
    model, reporter = torch.nn.Sequential(torch.nn.Linear(2, 2)), Configurations()
    watch = tap.watch(model, name="m")
    assert described(reporter, "m")["model.dtype"] == "float32"
    model.bfloat16().eval()
    now = described(reporter, "m")
    watch.close()
    assert now == described(reporter, "m")
    assert now == {
        "model.class": "Sequential",
        "model.training": "False",
        "model.dtype": "bfloat16",
        "model.device_type": "cpu",
        "model.quantization": "None",
    }


@pytest.mark.slow
def test_a_transformers_model_reports_attention_and_rope():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, name_or_path="/home/ann/m")
    config.motto = "private"
    model = transformers.LlamaForCausalLM(config)
    config.quantization_config = {"quant_method": "awq", "bits": 4, "dataset": ["private"]}
    watch = tap.watch(model, name="m")
    model.set_attn_implementation("eager")
    found = described(None, "m")
    watch.close()
    assert found["model.attn_implementation"] == "eager"
    assert found["model.rope_parameters.rope_theta"] == "10000"
    assert (found["model.quantization"], found["model.quantization.bits"]) == ("awq", "4")
    assert "private" not in str(found)
    assert "/home" not in str(found)
    assert described()["version.transformers"] == transformers.__version__


def test_a_session_reports_its_providers_and_options():
    onnxruntime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    graph = '<ir_version: 9, opset_import: ["": 17]> g (float x) => (float y) {y = Relu(x)}'
    data = onnx.parser.parse_model(graph).SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    watch = tap.watch(session, name="m")
    found = described(None, "m")
    watch.close()
    assert found["model.providers"] == "CPUExecutionProvider"
    assert found["model.graph_optimization_level"] == "ORT_ENABLE_ALL"


def test_settings_are_sent_once_for_each_digest_and_again_when_wanted(fleet):
    def sent(mode):
        found = (beat.configuration for beat in fleet.heartbeats)
        return [one for one in found if one.settings.get("e.mode") == mode]

    configuration.note("e", {"mode": "fast", "policy": "acme"})
    tap.init(endpoint=fleet.endpoint, redact=["acme"])
    fleet.wait_for(lambda: len(fleet.heartbeats) > 3)
    (first,) = sent("fast")
    assert first.settings["e.policy"] == "[REDACTED]"
    assert fleet.heartbeats[-1].configuration.digest == first.digest
    fleet.fleet_reply = HeartbeatReply(interval_millis=50, wanted_digests=[first.digest])
    fleet.wait_for(lambda: len(sent("fast")) > 1)
    configuration.note("e", {"mode": "slow"})
    fleet.wait_for(lambda: sent("slow"))
    assert sent("slow")[0].digest != first.digest
