"""Delivers vLLM's fatal errors before it kills the process, and counts each of them once.

vLLM catches and logs them, so no exception hook sees them. The bridge from standard `logging`
records them, as it does all of vLLM's logs.
"""

import logging
from collections.abc import Callable
from typing import Any

from tensortap._api import flush
from tensortap._base.guard import guard
from tensortap._base.patch import Patch
from tensortap._core import failure
from tensortap.integrations.engines.vllm.patching import Feature
from tensortap_proto import attributes as names

LOGGERS = (
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.logging_utils.dump_input",
)
# Only after these may we wait: other errors come from threads that go on serving.
FATAL = (
    "EngineCore failed to start",
    "EngineCore encountered a fatal error",
    "WorkerProc failed",
    "WorkerProc hit an exception",
    "Error getting async model runner output",
    "Worker proc %s died unexpectedly",
)
# Messages and exceptions that only follow from a failure which has been reported.
SEQUELS = (
    "Dumping input data",
    "Dumping scheduler",
    "Worker failed with error",
    "WorkerProc initialization failed",
)
_FLUSH_SECONDS = 2.0  # vLLM leaves 4 s between SIGTERM and SIGKILL.

_feature = Feature("errors")


def attach() -> None:
    for name in LOGGERS:
        # Not a handler, which vLLM's next `dictConfig` would remove.
        Patch(logging.getLogger(name), "handle", _handle).apply()
    with _feature:
        from vllm.v1.engine.core_client import BackgroundResources, MPClient
        from vllm.v1.engine.exceptions import EngineDeadError

        is_explained = False  # Whether the latest engine's end is known already.

        def on_start(*_: Any, **__: Any) -> None:
            nonlocal is_explained
            is_explained = False

        def on_error(error: BaseException, *_: Any, **__: Any) -> None:
            if is_explained:
                failure.report(error)

        def on_last_word(result: Any, error: BaseException | None) -> None:
            """The front end raises this for every request from now on, and the core knew why.

            A core that is killed has no last word, and then these errors are the only news.
            """
            nonlocal is_explained
            if isinstance(error, EngineDeadError):
                failure.report(error)
                is_explained = True

        def on_shutdown(client: Any, *_: Any, **__: Any) -> None:
            """The requests that a normal stop cuts off get the same error."""
            nonlocal is_explained
            is_explained |= not client.resources.engine_dead

        _feature.wrap(EngineDeadError, "__init__", before=on_error)
        _feature.wrap(MPClient, "__init__", before=on_start)
        _feature.wrap(BackgroundResources, "validate_alive", after=on_last_word)
        _feature.wrap(MPClient, "shutdown", before=on_shutdown)


def _handle(handle: Callable[[logging.LogRecord], None], record: logging.LogRecord) -> None:
    message = record.msg if isinstance(record.msg, str) else ""
    with guard:
        error = record.exc_info[1] if record.exc_info else None
        if message.startswith(SEQUELS):
            vars(record)[names.ERROR_ECHO] = True
        elif error is not None and str(error).startswith(SEQUELS):
            failure.report(error)
    handle(record)
    if message.startswith(FATAL):
        flush(_FLUSH_SECONDS)
