"""The errors of TensorRT's ONNX parser."""

import os
from typing import Any

from tensortap._guard import guard
from tensortap.errors.codes import ParserCode
from tensortap.errors.status import Status
from tensortap.integrations.tensorrt import errors


def parser_errors(parser: Any) -> list[Status]:
    """Return the errors that an OnnxParser holds. This reports nothing."""
    return [_status(parser.get_error(index)) for index in range(parser.num_errors)]


def parse(parser: Any, model: bytes | str | os.PathLike[str]) -> list[Status]:
    """Parse a serialised model or a file, and report and return its errors: none on success.

    The parser also logs each error in several lines, which are stored but not counted.
    """
    parser.clear_errors()
    found: list[Status] = []
    logged = errors.thread.held = []
    try:
        if isinstance(model, str | os.PathLike):
            parsed = parser.parse_from_file(os.fspath(model))
        else:
            parsed = parser.parse(model)
        if not parsed:
            # A file that cannot be read is only logged.
            reason = logged[0].description if logged else "the parser gave no reason"
            found = parser_errors(parser) or [Status(ParserCode.MODEL_DESERIALIZE_FAILED, reason)]
    finally:
        errors.thread.held = None
        with guard:
            for status in logged:
                errors.report(status, echo=bool(found))
            for status in found:
                errors.report(status)
    return found


def _status(error: Any) -> Status:
    name, node, line = error.code().name, error.node(), error.line()
    return Status(
        ParserCode.__members__.get(name, name),
        error.desc(),
        file=error.file() or None,
        line=line if line > 0 else None,
        function=error.func() or None,
        node_index=node if node >= 0 else None,
        node_name=error.node_name() or None,
        operator=error.node_operator() or None,
        function_stack=error.local_function_stack(),
    )
