"""Starts the agent in one of vLLM's processes, and attaches to the worker if it gets one."""

import contextlib
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tensortap import _api
from tensortap._base import env
from tensortap._base.patch import Patch
from tensortap._core import agent
from tensortap.integrations.engines.vllm import fatal, mistakes, stopping
from tensortap.integrations.engines.vllm.patching import Feature
from tensortap.integrations.engines.vllm.steps import Steps  # before any fork
from tensortap.logs import standard
from tensortap_proto import attributes as names

# vLLM runs this module as a short-lived process, to learn what a model class supports.
_INSPECTION = "vllm.model_executor.models.registry"
# With its own tracing, vLLM overwrites the first for its children. The second keeps the user's.
_TRACES, _USERS_TRACES = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "TENSORTAP_VLLM_TRACES_ENDPOINT"

_workers, _identity = Feature("steps"), Feature("identity")
_own_settings: object = None  # those of the agent that we started, which a fork keeps


def enable(*, layers: bool) -> None:
    """Raises ValueError, having changed nothing, if a setting of the agent is invalid."""
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None) == _INSPECTION:
        return
    if agent.running is None:
        _start_agent({})
    if agent.running is None:  # OTEL_SDK_DISABLED
        return
    if layers:
        # The cache's key ignores hooks, so it would serve graphs without probes to us, and
        # graphs with probes to others. A key of our own would not do: a graph that is loaded
        # skips the tracing which defines the probes' operators and makes their token.
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
    fatal.attach()
    stopping.attach()
    standard.is_harmless = mistakes.is_clients
    with _workers:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        # Patching the instance that this holds serves any platform's subclass of the worker,
        # and keeps the GPU's modules out of the front end.
        Patch(WorkerWrapperBase, "init_device", functools.partial(_init_device, layers)).apply()


def _init_device(
    layers: bool, original: Callable[..., Any], wrapper: Any, *arguments: Any, **keywords: Any
) -> Any:
    result = original(wrapper, *arguments, **keywords)
    with _workers:
        _attach(wrapper.worker, layers=layers)
    return result


def _attach(worker: Any, *, layers: bool) -> None:
    model = None
    with _identity:
        config = worker.vllm_config.model_config
        # A hub's revision equals what was asked for, such as "main", and knows its commit.
        model = config.served_model_name, getattr(config.revision, "resolved", config.revision)
    with _identity:
        if agent.running and agent.running.settings is _own_settings:
            _start_agent({names.RANK: worker.rank, **_gpu(worker.device)})
    stopping.check_executor(worker)
    from tensortap.integrations.engines.vllm.probes import Probes

    # In this order, so that a step's span is open around its probes.
    Probes(worker, model).attach(layers=layers)
    Steps(model).attach(worker)


def _start_agent(resource: dict[str, object]) -> None:
    global _own_settings
    attributes = env.pairs(env.first("OTEL_RESOURCE_ATTRIBUTES"))
    named = names.SERVICE_NAME in attributes or env.first("OTEL_SERVICE_NAME")
    # A worker stays the one that it was before it knew its rank.
    instance = agent.running.pipeline.instance_id if agent.running else None
    chosen = attributes.get(names.SERVICE_INSTANCE_ID)
    if chosen and not instance and multiprocessing.parent_process():
        instance = f"{chosen}-{os.getpid()}"  # as a forked child has
    with _users_traces_endpoint():
        _api.init(service=None if named else "vllm", instance_id=instance, resource=resource)
    _own_settings = agent.running and agent.running.settings


@contextlib.contextmanager
def _users_traces_endpoint() -> Iterator[None]:
    current = os.environ.get(_TRACES)
    os.environ[_TRACES] = os.environ.setdefault(_USERS_TRACES, current or "")
    try:
        yield
    finally:
        if current is None:
            del os.environ[_TRACES]
        else:
            os.environ[_TRACES] = current


def _gpu(device: Any) -> dict[str, object]:
    """vLLM's workers all see every GPU and have no LOCAL_RANK, so only they know their own."""
    if getattr(device, "type", None) != "cuda":
        return {}
    found = sys.modules["torch"].cuda.get_device_properties(device)
    return {names.GPU_ID: f"GPU-{found.uuid}", names.GPU_MODEL: found.name}
