"""Which checks the installed vLLM allows, as far as that shows without a model.

`tensortap doctor` runs this as a program, since vLLM is slow to import and may crash.
"""

import json
import pkgutil
from collections.abc import Iterator
from importlib.util import find_spec

OLD_RUNNER = "the old model runner has no hooks; use vLLM 0.36, or VLLM_USE_V2_MODEL_RUNNER=1"

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_HOOKS = {
    "steps": (
        "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
        *(f"{_WORKER}.{name}" for name in ("execute_model", "sample_tokens")),
    ),
    "probes": (f"{_WORKER}.load_model", f"{_RUNNER}.sample", f"{_RUNNER}.pool"),
    "logits": ("vllm.v1.worker.gpu.model_states.interface:ModelState.compute_sample_logits",),
    "layers": tuple(f"{_RUNNER}.{name}" for name in ("prepare_inputs", "_dummy_run")),
    "checksums": (f"{_WORKER}.has_incomplete_weight_update", f"{_WORKER}.reload_weights"),
    "errors": (
        "vllm.v1.engine.core_client:BackgroundResources.validate_alive",
        "vllm.entrypoints.serve:create_error_response",
    ),
    "clean_stop": (
        "vllm.v1.utils:kill_process_tree",
        "vllm.v1.executor.multiproc_executor:MultiprocExecutor._ensure_worker_termination",
    ),
}


def obstacles() -> Iterator[tuple[str, str]]:
    """A check, and why it would be unavailable or partial."""
    from vllm import envs
    from vllm.platforms import current_platform

    if find_spec("vllm.v1.worker.gpu_model_runner") and not envs.VLLM_USE_V2_MODEL_RUNNER:
        yield "probes", OLD_RUNNER
    for check, hooks in _HOOKS.items():
        for hook in hooks:
            try:
                pkgutil.resolve_name(hook)
            except (AttributeError, ImportError) as error:
                yield check, str(error)
                break
    if current_platform.is_cpu():
        yield "checksums", "on a CPU, vLLM may pack weights where they cannot be read"


if __name__ == "__main__":
    print(json.dumps(list(obstacles())))
