"""What the plugin does in every process of SGLang: the agent, its role, errors and clean stop."""

import functools
import logging
import multiprocessing
import sys
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from tensortap._base.patch import Around, Patch, observing
from tensortap._core import agent
from tensortap.engines import membership, stopping
from tensortap.engines.engine import FatalLogs, Feature, start_agent
from tensortap.engines.health import ReplicaHealth
from tensortap.engines.serving import Enforcement
from tensortap.engines.sglang import configuration, frontend, labels
from tensortap.engines.sglang.scheduler import SchedulerAdapter, world_rank
from tensortap.integrations.process import sigterm
from tensortap.integrations.process.logging import downgrade_errors
from tensortap_proto import attributes as names
from tensortap_proto import replicas

FATAL_LOGS = FatalLogs(
    loggers=(
        "sglang.srt.entrypoints.engine",
        "sglang.srt.entrypoints.http_server",
        "sglang.srt.managers.data_parallel_controller",
        "sglang.srt.managers.detokenizer_manager",
        "sglang.srt.managers.multi_tokenizer_mixin",
        "sglang.srt.managers.scheduler",
        "sglang.srt.managers.tokenizer_manager",
        "sglang.srt.utils.watchdog",
    ),
    fatal=(
        "DataParallelController hit an exception",
        "DetokenizerManager hit an exception",
        "Scheduler hit an exception",
    ),
    consequences=(
        "Dumped ",
        "Dumping requests before crash",
        "No live scheduler processes",
        "Received SIGQUIT",
        "Received sigquit",
        "SIGQUIT received",
        "Scheduler debug info",
        "Scheduler or DataParallelController",
        "Signal SIGTERM received while health check failed",
        "Subprocess ",
    ),
    uncaught=True,
)
# After a failure SGLang dumps its schedulers' stacks, and logs all of that as errors.
DUMP_LOGS = FatalLogs(("sglang.srt.utils.cudacore_pyspy_dump_utils",), fatal=(), consequences=("",))
# SGLang's names for the roles that tensortap has its own for.
_ROLES = {"tokenizer": replicas.FRONTEND, "scheduler": replicas.RANK, "dp_controller": "controller"}

_steps, _identity = Feature("SGLang", "steps"), Feature("SGLang", "identity")
_clean_stop, _fail_health = Feature("SGLang", "clean_stop"), Feature("SGLang", "fail_health")


def enable(*, layers: bool) -> None:
    """Raises ValueError, having changed nothing, if a setting of the agent is invalid."""
    enforcement = Enforcement.from_environment()
    start_agent("sglang", {})
    if agent.running is None:  # OTEL_SDK_DISABLED
        return
    health = ReplicaHealth(_fail_health) if enforcement.fail_health else None
    FATAL_LOGS.attach()
    DUMP_LOGS.attach()
    downgrade_errors(_is_harmless)
    labels.install()
    with _identity:
        from sglang.srt import runtime_context

        _patch_function(runtime_context.publish, _publish)
    if stopping.listen(_clean_stop):
        # Until it serves, SGLang leaves SIGTERM to end its launcher, which kills all children.
        sigterm.around_stop = lambda: stopping.dismissing(_children(None))
        with _clean_stop:
            from sglang.srt.utils import kill_process_tree

            _patch_function(kill_process_tree, observing(before=_before_kill, guard=_clean_stop))

    def starting(scheduler: Any, *_: Any, **__: Any) -> None:
        configuration.report()
        SchedulerAdapter(scheduler, enforcement, health).attach(layers=layers)

    def schedulers(module: Any) -> None:
        Patch(module.Scheduler, "__init__", observing(before=starting, guard=_steps)).apply()

    _steps.after_import("sglang.srt.managers.scheduler", schedulers)
    frontend.install()
    if health:
        fail = functools.partial(frontend.fail_health_checks, health, _fail_health)
        _fail_health.after_import("sglang.srt.entrypoints.http_server", fail)


def _patch_function(function: Any, around: Around) -> None:
    """Patch it in each module that has imported it by name, as SGLang's do before plugins load."""
    name = function.__name__
    for path, module in tuple(sys.modules.items()):
        is_sglangs = path.partition(".")[0] in ("sglang", "__main__")
        if is_sglangs and getattr(module, "__dict__", {}).get(name) is function:
            Patch(module, name, around).apply()


def _publish(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Each process publishes its settings once, with its role, before it starts any other."""
    result = original(*arguments, **keywords)
    with _identity:
        _take_role(keywords.get("role", ""))
    return result


def _take_role(own_name: str) -> None:
    from sglang.srt.runtime_context import get_device, get_parallel, get_serving

    parallel, role = get_parallel(), _ROLES.get(own_name, own_name)
    if role == replicas.RANK:
        # The ranks of data-parallel attention share one model, so they stay one replica.
        has_own_copy = parallel.dp_size > 1 and parallel.attn_dp_size == 1
        copy = parallel.dp_rank if has_own_copy else None
        start_agent("sglang", {names.RANK: world_rank()}, role=role, data_parallel_rank=copy)
    elif role != replicas.FRONTEND or (
        get_serving().tokenizer_worker_num > 1 and multiprocessing.parent_process()
    ):
        start_agent("sglang", {}, role=role)
    elif parallel.nnodes > 1:
        address, _, port = str(parallel.dist_init_addr).rpartition(":")
        start_agent("sglang", {}, role=role, server=membership.meeting_at(address, port))
    else:
        start_agent("sglang", {}, role=role, server=membership.OWN)
    if get_device().use_ray:
        _clean_stop.is_unavailable("Ray kills its actors unannounced, so a stop reads as a crash")


def _before_kill(
    parent_pid: int | None, include_parent: bool = True, skip_pid: object = None, *_: Any, **__: Any
) -> None:
    """SGLang ends its detokenizer with SIGKILL at every stop, and after a failure itself too."""
    if include_parent and parent_pid:
        stopping.dismiss([parent_pid])
    else:
        stopping.dismiss(pid for pid in _children(parent_pid) if pid != skip_pid)


def _children(pid: int | None) -> list[int]:
    import psutil  # SGLang depends on it.

    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


# The starts of messages that SGLang logs as errors, though the server is not at fault.
_HARMLESS_MESSAGES = (
    # Requests that it answers with a 400.
    "[http_server] Error: ",
    "Error converting Anthropic request",
    "Error converting count_tokens request",
    "Error converting streaming request",
    "Error in preprocessing prompt inputs",
    "Grammar compilation raised an exception",
    "Hit invalid ",
    "Rejecting ",
    # Answers that are sent in another form, as when `max_tokens` cuts a tool call short.
    "Falling back to nested",
    "Required tool JSON parse error",
    "Tool call parsing error",
    # What the operator has asked for.
    "Signal SIGTERM received while force shutdown flag set",
    "Using custom SIGQUIT handler",
)
# The functions that log only why they refuse a request, or ignore a header of it.
_REFUSING_FUNCTIONS = (
    "_handle_generate_request",
    "_reject_bad_request",
    "extract_custom_labels",
    "handle_generate_request",
)


def _is_harmless(record: logging.LogRecord) -> bool:
    if not record.name.startswith("sglang."):
        return False
    if isinstance(sys.exception(), BrokenPipeError) and (
        parent := multiprocessing.parent_process()
    ):
        return not parent.is_alive()  # It was stopped while this process was still importing.
    if record.funcName == "set_finish_with_abort":  # It takes the status that the client gets.
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name != record.funcName:
            frame = frame.f_back
        status = frame.f_locals.get("status_code") if frame else None
        return not isinstance(status, int) or status < HTTPStatus.INTERNAL_SERVER_ERROR
    return record.funcName in _REFUSING_FUNCTIONS or str(record.msg).startswith(_HARMLESS_MESSAGES)
