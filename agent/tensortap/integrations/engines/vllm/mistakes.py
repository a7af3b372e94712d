"""Tells a client's mistake, which vLLM often logs as an error, from a fault of the server."""

import logging
import sys
from http import HTTPStatus

from tensortap.integrations.engines.vllm.patching import Feature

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

_feature = Feature("errors")


def is_clients(record: logging.LogRecord) -> bool:
    """vLLM's own verdict counts: the status that the client gets for what the record holds."""
    if isinstance(record.msg, str) and record.msg.startswith(_BAD_GRAMMAR):
        return True
    if not record.name.startswith(_FRONT_END) or record.name.startswith(_OF_SERVER):
        return False
    arguments = record.args if isinstance(record.args, tuple) else ()
    logged = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    with _feature:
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
