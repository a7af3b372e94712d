"""A plugin of the tests' own. Before each step, it plants the faults that a file has gained."""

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
