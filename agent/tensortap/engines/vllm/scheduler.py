"""The hooks into vLLM's scheduler: its load goes with each batch, and its blocks are cleared.

Blocks in the prefix cache are not cleared. One with a NaN spoils the requests that have its prefix
until it is evicted.
"""

from collections.abc import Callable
from typing import Any

from tensortap._base.patch import Patch
from tensortap.engines.engine import Feature, Hook

MODULE = "vllm.v1.core.sched.scheduler"
EXECUTOR = "vllm.v1.executor.abstract"
METHODS = ("schedule", "get_request_counts", "get_kv_cache_usage")

# Of a batch, which vLLM pickles: the sequences left waiting, and the share of the cache in use.
LOAD_FIELD = "tensortap_load"

_step_load, _clearing = Feature("vLLM", "step_load"), Feature("vLLM", "cache_clearing")


class BlockClearing:
    """Has vLLM zero a KV-cache block before its next use, as it does for hybrid models.

    Some attention kernels multiply a block's unused slots by zero. One request's NaN would then
    spoil, and so fail, each short request that gets the block after it.
    """

    def __init__(self) -> None:
        self._workers_can = False  # A worker that was not told fails on a block to be zeroed.

    def workers_starting(self, executor: Any, kv_cache_configs: Any, *_: Any, **__: Any) -> None:
        self._workers_can = False
        if all(config.kv_cache_groups for config in kv_cache_configs):
            for config in kv_cache_configs:
                _ask_for_zeroing(config)
            self._workers_can = True

    def scheduler_starting(self, *_: Any, kv_cache_config: Any, **__: Any) -> None:
        if self._workers_can:
            _ask_for_zeroing(kv_cache_config)
            _clearing.works()


def _ask_for_zeroing(config: Any) -> None:
    if not config.needs_kv_cache_zeroing:  # Read first, which raises if the name has gone.
        config.needs_kv_cache_zeroing = True


EXECUTOR_HOOKS = (Hook("executor", "initialize_from_config", BlockClearing.workers_starting),)
SCHEDULER_HOOKS = (Hook("scheduler", "__init__", BlockClearing.scheduler_starting),)


def attach(*, clears_blocks: bool) -> None:
    _step_load.after_import(MODULE, _hook)
    if clears_blocks:
        clearing = BlockClearing()
        _clearing.after_import(
            EXECUTOR,
            lambda found: _clearing.attach(EXECUTOR_HOOKS, {"executor": found.Executor}, clearing),
        )
        _clearing.after_import(
            MODULE,
            lambda found: _clearing.attach(
                SCHEDULER_HOOKS, {"scheduler": found.Scheduler}, clearing
            ),
        )


def _hook(module: Any) -> None:
    for method in METHODS:
        getattr(module.Scheduler, method)
    Patch(module.Scheduler, "schedule", _schedule).apply()


def _schedule(
    original: Callable[..., Any], scheduler: Any, /, *arguments: Any, **named: Any
) -> Any:
    output = original(scheduler, *arguments, **named)
    try:  # Unlike a `with`, this is free while nothing goes wrong.
        _, waiting = scheduler.get_request_counts()
        setattr(output, LOAD_FIELD, (int(waiting), float(scheduler.get_kv_cache_usage())))
    except Exception:
        with _step_load:
            raise
    return output
