"""What the plugin does in every process of vLLM: the agent, its errors and its clean stop."""

import contextlib
import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

from tensortap._api import reinstall_integrations, shutdown
from tensortap._base.patch import Patch, observing
from tensortap._core import agent, failure
from tensortap.engines import membership, stopping
from tensortap.engines.engine import (
    Engine,
    FatalLogs,
    Feature,
    Hook,
    start_agent,
    worker_resource,
)
from tensortap.engines.health import ReplicaHealth
from tensortap.engines.serving import NON_FINITE, Enforcement
from tensortap.engines.vllm import canary_core, drafts, frontend, scheduler, verdicts
from tensortap.engines.vllm.canary_rank import CanaryReader
from tensortap.engines.vllm.worker import WorkerAdapter, model_key
from tensortap.integrations.process.logging import downgrade_errors
from tensortap_proto import replicas

# vLLM runs this module as a short-lived process, to learn what a model class supports.
_INSPECTION = "vllm.model_executor.models.registry"
# With its own tracing, vLLM overwrites the first for its children. The second keeps the user's.
_TRACES, _USERS_TRACES = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "TENSORTAP_VLLM_TRACES_ENDPOINT"
_RAY_VARIABLES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"  # to the actors, which are not our children

FATAL_LOGS = FatalLogs(
    loggers=(
        "vllm.v1.engine.core",
        "vllm.v1.executor.multiproc_executor",
        "vllm.logging_utils.dump_input",
    ),
    fatal=(
        "EngineCore failed to start",
        "EngineCore encountered a fatal error",
        "WorkerProc failed",
        "WorkerProc hit an exception",
        "Error getting async model runner output",
        "Worker proc %s died unexpectedly",
    ),
    consequences=(
        "Dumping input data",
        "Dumping scheduler",
        "Worker failed with error",
        "WorkerProc initialization failed",
    ),
)
# A stream of the Messages API logs a new error with the text of ours, whose cause is reported.
_FAILED_REQUESTS = FatalLogs(
    loggers=("vllm.entrypoints.anthropic.serving",), fatal=(), consequences=(NON_FINITE,)
)

_steps, _identity = Feature("vLLM", "steps"), Feature("vLLM", "identity")
_errors, _clean_stop = Feature("vLLM", "errors"), Feature("vLLM", "clean_stop")


def enable(*, layers: bool) -> None:
    """Raises ValueError, having changed nothing, if a setting of the agent is invalid."""
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None) == _INSPECTION:
        return
    enforcement = Enforcement.from_environment()
    _start_agent({})
    if agent.running is None:  # OTEL_SDK_DISABLED
        return
    if layers:
        # The cache's key ignores hooks, so it would serve graphs without probes to us, and
        # graphs with probes to others. A key of our own would not do: a graph that is loaded
        # skips the tracing which defines the probes' operators and makes their token.
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
    FATAL_LOGS.attach()
    if enforcement.fail_requests:
        _FAILED_REQUESTS.attach()
    downgrade_errors(_is_clients_mistake)
    _follow_roles()
    _follow_engine_death()
    _stop_children_cleanly()
    health = ReplicaHealth(verdicts.FAIL_HEALTH) if enforcement.fail_health else None
    frontend.attach(enforcement, health)
    scheduler.attach(clears_blocks=enforcement.needs_verdicts)
    drafts.attach()
    canary_core.attach()
    attach = functools.partial(_attach, layers=layers, enforcement=enforcement, health=health)
    with _steps:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        # Patching the instance that this holds serves any platform's subclass of the worker,
        # and keeps the GPU's modules out of the front end.
        Patch(WorkerWrapperBase, "init_device", functools.partial(_init_device, attach)).apply()


def _init_device(
    attach: Callable[[Any], None],
    original: Callable[..., Any],
    wrapper: Any,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    result = original(wrapper, *arguments, **keywords)
    with _steps:
        attach(wrapper.worker)
    return result


def _attach(
    worker: Any, *, layers: bool, enforcement: Enforcement, health: ReplicaHealth | None
) -> None:
    model = None
    with _identity:
        model = model_key(worker.vllm_config.model_config)
    with _identity:
        _start_agent(worker_resource(worker.rank, worker.device), role=replicas.RANK)
    with _clean_stop:
        parallel = worker.vllm_config.parallel_config
        backends = ("distributed_executor_backend", "data_parallel_backend")
        if any(getattr(parallel, name, None) == "ray" for name in backends):
            reason = "Ray kills its actors unannounced, so a stop reads as a crash"
            _clean_stop.is_unavailable(reason)
    engine = Engine("vllm", model)
    # First, so that its hooks are the inner ones: the adapter ignores all inside a warm-up.
    CanaryReader(worker, engine).attach(layers=layers)
    WorkerAdapter(worker, engine).attach(layers=layers)
    if enforcement.needs_verdicts:
        verdicts.Verdicts(worker, verdicts.feature_of(enforcement)).attach()
    if health:
        health.watch(engine)


def _start_agent(resource: Mapping[str, object], **place: Any) -> None:
    with _users_traces_endpoint():
        start_agent("vllm", resource, **place)


def _follow_roles() -> None:
    def front_ends(module: Any) -> None:
        around = observing(after=_configured, guard=_identity)
        Patch(module.EngineArgs, "create_engine_config", around).apply()

    def cores(module: Any) -> None:
        around = observing(before=_starting_ranks, guard=_identity)
        Patch(module.Executor, "__init__", around).apply()

    _identity.after_import("vllm.engine.arg_utils", front_ends)
    _identity.after_import("vllm.v1.executor.abstract", cores)


def _configured(config: Any, error: BaseException | None) -> None:
    """Every node's first process reads the arguments, and so does each of several API servers."""
    if error is not None:
        return
    parallel, server = config.parallel_config, membership.OWN
    has_own_front_end = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
    backends = (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    if multiprocessing.current_process().name.startswith("ApiServer_"):
        server = membership.inherited() or server
    elif "external_launcher" in backends:
        server = membership.of_launcher()
    elif parallel.nnodes > 1:
        server = membership.meeting_at(parallel.master_addr, parallel.master_port)
    elif "ray" in backends:
        copied = os.environ.get(_RAY_VARIABLES, "").split(",")
        os.environ[_RAY_VARIABLES] = ",".join(sorted({*copied, membership.VARIABLE} - {""}))
    elif parallel.data_parallel_size_local < parallel.data_parallel_size and not has_own_front_end:
        address, port = parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port
        server = membership.meeting_at(address, port)
    _start_agent({}, role=replicas.FRONTEND, server=server)


def _starting_ranks(executor: Any, vllm_config: Any, *_: Any, **__: Any) -> None:
    """The engines of a dense model are each told that they are alone, and keep only their index."""
    parallel = vllm_config.parallel_config
    index = parallel.data_parallel_index
    is_named = multiprocessing.current_process().name.startswith("EngineCore_DP")
    is_one_of_several = is_named or index > 0 or parallel.data_parallel_size > 1
    _start_agent({}, role=replicas.CORE, data_parallel_rank=index if is_one_of_several else None)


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


class _EngineDeath:
    """Decides whether the front end's `EngineDeadError`, which every request then gets, counts.

    A core that is killed has no last word. Without a spool, these errors are then the only news.
    """

    def __init__(self) -> None:
        self._is_explained = False  # whether the latest engine's end is known already

    def client_starting(self, *_: Any, **__: Any) -> None:
        self._is_explained = False

    def client_stopping(self, client: Any, *_: Any, **__: Any) -> None:
        """The requests that a normal stop cuts off get the same error."""
        self._is_explained |= not client.resources.engine_dead

    def core_answered(self, result: Any, error: BaseException | None) -> None:
        """If it said that it is dead, it has also reported why."""
        if error is not None and type(error).__name__ == "EngineDeadError":
            failure.mark_reported(error)
            self._is_explained = True

    def error_made(self, error: BaseException, *_: Any, **__: Any) -> None:
        if running := agent.running:  # The requests in flight are about to fail.
            running.services.look_for_deaths()
        if self._is_explained:
            failure.mark_reported(error)


ENGINE_DEATH_HOOKS = (
    Hook("client", "__init__", _EngineDeath.client_starting),
    Hook("client", "shutdown", _EngineDeath.client_stopping),
    Hook("resources", "validate_alive", after=_EngineDeath.core_answered),
    Hook("dead_error", "__init__", _EngineDeath.error_made),
)


def _follow_engine_death() -> None:
    with _errors:
        from vllm.v1.engine.core_client import BackgroundResources, MPClient
        from vllm.v1.engine.exceptions import EngineDeadError

        owners = {
            "client": MPClient,
            "resources": BackgroundResources,
            "dead_error": EngineDeadError,
        }
        _errors.attach(ENGINE_DEATH_HOOKS, owners, _EngineDeath())


def _stop_children_cleanly() -> None:
    """By default vLLM follows SIGTERM with SIGKILL at once."""
    if not stopping.listen(_clean_stop):
        return

    def before_kill(module: Any) -> None:
        around = observing(before=lambda pid: stopping.dismiss([pid]), guard=_clean_stop)
        Patch(module, "kill_process_tree", around).apply()

    def before_killing_ranks(module: Any) -> None:
        """A rank that waits for a failed peer never sees the request to stop, and is killed too."""
        around = observing(
            before=lambda ranks: stopping.dismiss(one.pid for one in ranks), guard=_clean_stop
        )
        Patch(module.MultiprocExecutor, "_ensure_worker_termination", around).apply()

    def before_rank_ends(module: Any) -> None:
        """It then destroys its process groups, and may wait for a peer in native code."""
        around = observing(before=lambda _: shutdown(), guard=_clean_stop)
        Patch(module.WorkerProc, "shutdown", around).apply()

    def before_core_stops(module: Any) -> None:
        """It puts back SIGTERM's default action, and may get one at that moment.

        So a failed core says goodbye before it tells its front end, which answers with the signal.
        """
        goodbye = observing(before=lambda _: shutdown(), guard=_clean_stop)
        Patch(module.EngineCoreProc, "_send_engine_dead", goodbye).apply()
        around = observing(before=lambda _: reinstall_integrations(), guard=_clean_stop)
        Patch(module.EngineCore, "shutdown", around).apply()

    _clean_stop.after_import("vllm.v1.engine.core", before_core_stops)
    _clean_stop.after_import("vllm.v1.utils", before_kill)
    _clean_stop.after_import("vllm.entrypoints.launchers.dp_supervisor", before_kill)
    _clean_stop.after_import("vllm.v1.executor.multiproc_executor", before_killing_ranks)
    _clean_stop.after_import("vllm.v1.executor.multiproc_executor", before_rank_ends)


_FRONT_END = ("vllm.entrypoints", "vllm.renderers", "vllm.multimodal", "uvicorn")
# vLLM takes any ValueError for a client's, but these have no client, or answer 500 whatever failed.
_OF_SERVER = (
    "vllm.entrypoints.cli",
    "vllm.entrypoints.launchers",
    "vllm.entrypoints.rl",
    "vllm.entrypoints.serve.elastic_ep",
    "vllm.entrypoints.serve.fault_tolerance",
)
# The engine core logs this, and answers only the request that brought the grammar.
_BAD_GRAMMAR = "Failed to compile grammar for request"
# The web framework answers these itself.
_OF_FRAMEWORK = ("RequestValidationError", "ClientDisconnect")


def _is_clients_mistake(record: logging.LogRecord) -> bool:
    """vLLM often logs one as an error. What counts is the status that the client gets for it."""
    if isinstance(record.msg, str) and record.msg.startswith(_BAD_GRAMMAR):
        return True
    if not record.name.startswith(_FRONT_END) or record.name.startswith(_OF_SERVER):
        return False
    arguments = record.args if isinstance(record.args, tuple) else ()
    logged = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    with _errors:
        for value in (logged, *arguments, sys.exception()):
            if isinstance(value, TypeError) and "stream generator" in str(record.msg):
                return False  # The request was accepted, so this is a bug in what serves it.
            if status := _status(value):
                return 400 <= status < 500 or status == HTTPStatus.NOT_IMPLEMENTED
    return False


def _status(value: object) -> int | None:
    if isinstance(value, Exception):
        if type(value).__name__ in _OF_FRAMEWORK:
            return HTTPStatus.BAD_REQUEST
        if type(value).__name__ == "HTTPException":
            return getattr(value, "status_code", None)
        from vllm.entrypoints.serve import create_error_response

        value = create_error_response(value)
    code = getattr(getattr(value, "error", None), "code", None)
    return code if isinstance(code, int) else None
