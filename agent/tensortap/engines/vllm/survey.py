"""Which checks the installed vLLM allows, as far as that shows without a model.

`tensortap doctor` runs this as a program, since vLLM is slow to import and may crash.
"""

import json
from collections.abc import Iterator
from importlib.util import find_spec

from tensortap.engines.engine import Hook, missing_names
from tensortap.engines.vllm import (
    canary_core,
    canary_rank,
    drafts,
    frontend,
    plugin,
    scheduler,
    verdicts,
    worker,
)

_CLASSES = {
    "worker": "vllm.v1.worker.gpu_worker:Worker",
    "runner": "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
    "model_state": "vllm.v1.worker.gpu.model_states.interface:ModelState",
    "client": "vllm.v1.engine.core_client:MPClient",
    "resources": "vllm.v1.engine.core_client:BackgroundResources",
    "processor": f"{frontend.PROCESSOR}:OutputProcessor",
    "scheduler": f"{scheduler.MODULE}:Scheduler",
    "core": f"{canary_core.MODULE}:EngineCore",
    "dead_error": "vllm.v1.engine.exceptions:EngineDeadError",
}


def _paths(*hooks: Hook) -> list[str]:
    return [f"{_CLASSES[hook.owner]}.{hook.method}" for hook in hooks]


_NEEDED = {
    "steps": [
        "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
        *_paths(*worker.STEP_HOOKS),
    ],
    "probes": _paths(*worker.MODEL_HOOKS, *worker.OUTPUT_HOOKS),
    "logits": _paths(*worker.LOGITS_HOOKS),
    "layers": _paths(*worker.LAYER_HOOKS),
    "checksums": _paths(*worker.WEIGHT_HOOKS),
    "requests": _paths(*frontend.REQUEST_HOOKS),
    "traceparent": [f"{frontend.LLM}:AsyncLLM.add_request"],
    "step_load": [
        *(f"{scheduler.MODULE}:Scheduler.{method}" for method in scheduler.METHODS),
        *_paths(*worker.LOAD_HOOKS),
    ],
    "waits": ["vllm.distributed.parallel_state:get_tp_group"],
    "canary": _paths(*canary_core.CORE_HOOKS, *canary_rank.HOOKS),
    "drafts": _paths(*drafts.HOOKS),
    "fail_requests": _paths(*verdicts.SAMPLE_HOOKS, *frontend.VERDICT_HOOKS),
    "cache_clearing": [f"{scheduler.EXECUTOR}:Executor.initialize_from_config"],
    "fail_health": [f"{frontend.LLM}:AsyncLLM.check_health"],
    "errors": ["vllm.entrypoints.serve:create_error_response", *_paths(*plugin.ENGINE_DEATH_HOOKS)],
    "clean_stop": [
        "vllm.v1.utils:kill_process_tree",
        "vllm.v1.engine.core:EngineCoreProc._send_engine_dead",
        "vllm.v1.executor.multiproc_executor:MultiprocExecutor._ensure_worker_termination",
        "vllm.v1.executor.multiproc_executor:WorkerProc.shutdown",
    ],
}


def obstacles() -> Iterator[tuple[str, str]]:
    """A check, and why it would be unavailable or partial."""
    from vllm import envs
    from vllm.platforms import current_platform

    if find_spec(worker.OLD_RUNNER) and not envs.VLLM_USE_V2_MODEL_RUNNER:
        yield "probes", worker.OLD_RUNNER_ADVICE
    yield from missing_names(_NEEDED)
    if current_platform.is_cpu():
        yield "checksums", "on a CPU, vLLM may pack weights where they cannot be read"


if __name__ == "__main__":
    print(json.dumps(list(obstacles())))
