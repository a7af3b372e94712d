"""Passes the scheduler's queue length and KV-cache use to the workers, with each batch."""

from collections.abc import Callable
from typing import Any

from tensortap._base.patch import Patch
from tensortap.engines.engine import Feature

MODULE = "vllm.v1.core.sched.scheduler"
METHODS = ("schedule", "get_request_counts", "get_kv_cache_usage")

_FIELD = "tensortap_load"  # vLLM pickles the batch, and so this too.

_step_load = Feature("vLLM", "step_load")


def attach() -> None:
    _step_load.after_import(MODULE, _hook)


def load_of(scheduler_output: Any) -> tuple[int | None, float | None]:
    """The sequences left waiting and the share of the cache in use, with this batch scheduled."""
    return getattr(scheduler_output, _FIELD, (None, None))


def _hook(module: Any) -> None:
    for method in METHODS:
        getattr(module.Scheduler, method)
    Patch(module.Scheduler, "schedule", _schedule).apply()


def _schedule(
    original: Callable[..., Any], scheduler: Any, /, *arguments: Any, **named: Any
) -> Any:
    output = original(scheduler, *arguments, **named)
    with _step_load:
        _, waiting = scheduler.get_request_counts()
        setattr(output, _FIELD, (int(waiting), float(scheduler.get_kv_cache_usage())))
    return output
