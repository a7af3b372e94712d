"""`Status`, an error that says which node and input it is about, and `StatusError`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tensortap._compiling import is_compiling
from tensortap._guard import guard
from tensortap._values import clean_attributes, text
from tensortap.errors import failure, reporting
from tensortap.errors.codes import Code
from tensortap.logs.emit import own_attributes
from tensortap.logs.location import of_frame, short_path
from tensortap_proto import attributes as names


@dataclass(frozen=True)
class Status:
    """An error to `report`, to raise as a `StatusError`, or to collect.

    `code` is a `ParserCode`, a `RuntimeCode`, or the name of another runtime's code. `file`,
    `line` and `function` say where it was found, and `function_stack` names the model's local
    functions that enclose the node, outermost first.
    """

    code: Code
    description: str = ""
    _: KW_ONLY
    file: str | None = None
    line: int | None = None
    function: str | None = None
    node_index: int | None = None
    node_name: str | None = None
    operator: str | None = None
    input_name: str | None = None
    function_stack: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.code, Code) and self.code):
            raise TypeError(f"code must be a ParserCode, RuntimeCode or name, not {self.code!r}")
        stack = self.function_stack or ()
        stack = (stack,) if isinstance(stack, str) else tuple(map(text, stack))
        object.__setattr__(self, "function_stack", stack)
        object.__setattr__(self, "description", text(self.description))

    @property
    def ok(self) -> bool:
        """Whether the code is SUCCESS."""
        return self._code_name == "SUCCESS"

    def report(
        self,
        *,
        request_id: object = None,
        fingerprint: str | Sequence[str] | None = None,
        attributes: Mapping[str, object] | None = None,
        **more: object,
    ) -> None:
        """Send this to the collector and to the open `ErrorRecorder`s, unless it is `ok`."""
        if is_compiling():
            return
        with guard:
            if fingerprint is not None:
                more["fingerprint"] = fingerprint
            own = own_attributes(request_id, attributes, more)
            reporting.report(self, reporting.recorders.get(), of_frame(sys._getframe(1)), own)

    def __str__(self) -> str:
        node = [
            None if self.node_index is None else f"#{self.node_index}",
            self.node_name and repr(self.node_name),
            self.operator and f"({self.operator})",
        ]
        places = [
            any(node) and f"node {' '.join(filter(None, node))}",
            self.input_name and f"input {self.input_name!r}",
            self.function_stack and f"in {' > '.join(self.function_stack)}",
        ]
        where = ", ".join(str(place) for place in places if place)
        summary = f"{self._code_name}: {self.description}" if self.description else self._code_name
        return f"{summary} [{where}]" if where else summary

    @property
    def _code_name(self) -> str:
        return self.code if isinstance(self.code, str) else self.code.name

    def _attributes(self) -> dict[str, Any]:
        return clean_attributes(
            {
                names.STATUS_CODE: self._code_name,
                names.STATUS_DESCRIPTION: self.description,
                names.STATUS_FILE: short_path(text(self.file)) if self.file else None,
                names.STATUS_LINE: self.line,
                names.STATUS_FUNCTION: self.function or None,
                names.STATUS_NODE_INDEX: self.node_index,
                names.STATUS_NODE_NAME: self.node_name or None,
                names.STATUS_OPERATOR: self.operator or None,
                names.STATUS_INPUT_NAME: self.input_name or None,
                names.STATUS_FUNCTION_STACK: self.function_stack or None,
            }
        )


class StatusError(Exception):
    """Raises a `Status`, which is reported with its fields wherever the exception is."""

    __module__ = "tensortap"

    def __init__(self, status: Status) -> None:
        if not isinstance(status, Status):
            raise TypeError(f"StatusError takes a Status, not {type(status).__name__}")
        super().__init__(status)
        self.status = status
        failure.attach(self, status)
