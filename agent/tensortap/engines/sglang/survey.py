"""Which checks the installed SGLang allows, as far as that shows without a model.

`tensortap doctor` runs this as a program, since SGLang is slow to import and may crash.
"""

import importlib
import json

from tensortap.engines.engine import Hook, missing_names
from tensortap.engines.sglang import canary, frontend, scheduler, verdicts

_MANAGERS = "sglang.srt.managers"
_CLASSES = {
    "scheduler": f"{_MANAGERS}.scheduler:Scheduler",
    "worker": f"{_MANAGERS}.tp_worker:TpModelWorker",
    "runner": "sglang.srt.model_executor.model_runner:ModelRunner",
    "updater": f"{_MANAGERS}.scheduler_components.weight_updater:SchedulerWeightUpdaterManager",
    "manager": f"{_MANAGERS}.tokenizer_manager:TokenizerManager",
    "generation": f"{_MANAGERS}.tokenizer_manager:GenerateReqInput",
    "embedding": f"{_MANAGERS}.tokenizer_manager:EmbeddingReqInput",
}


def _paths(*hooks: Hook) -> list[str]:
    return [f"{_CLASSES[hook.owner]}.{hook.method}" for hook in hooks]


_NEEDED = {
    "steps": _paths(*scheduler.START_HOOKS, *scheduler.STEP_HOOKS, *scheduler.SAMPLING_HOOKS),
    "layers": _paths(*scheduler.LAYER_HOOKS),
    "checksums": _paths(*scheduler.WEIGHT_HOOKS),
    "canary": list(canary.NEEDED),
    "request_ids": [
        "sglang.srt.observability.req_time_stats:APIServerReqTimeStats",
        *_paths(*scheduler.BATCH_HOOKS),
    ],
    "requests": _paths(*frontend.REQUEST_HOOKS, *scheduler.RESULT_HOOKS),
    "fail_requests": [f"{_MANAGERS}.scheduler:FINISH_ABORT", *_paths(*verdicts.VERDICT_HOOKS)],
    "identity": ["sglang.srt.runtime_context:publish"],
    "clean_stop": ["sglang.srt.utils:kill_process_tree"],
}

if __name__ == "__main__":
    importlib.import_module("sglang.launch_server")  # If this fails, no hook is to blame.
    print(json.dumps(list(missing_names(_NEEDED))))
