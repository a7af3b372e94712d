"""The tests' own plugin. It keeps NCCL off, and plants the faults that a file gains."""

import json
import os

import faults
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    listed = open(os.environ["FAULTS"])  # noqa: SIM115 - for the life of the process

    def plant(runner, *arguments, **keywords):
        for line in listed:
            faults.plant(runner.model, *json.loads(line))

    forward = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
    HookRegistry.register(forward, plant, HookType.BEFORE)
    group = "sglang.srt.distributed.parallel_state.GroupCoordinator.__init__"
    HookRegistry.register(group, _without_gpus, HookType.AROUND)


def _without_gpus(original, *arguments, **keywords):
    """SGLang uses NCCL if it can be loaded, which it can beside the CUDA build of torch."""
    return original(*arguments, **keywords | {"use_pynccl": False, "use_custom_allreduce": False})
