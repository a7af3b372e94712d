"""Opens ONNX Runtime sessions, and gives their exceptions a Status.

A session cannot give values that were not outputs when it was made, nor start its profiler later.
"""

import contextlib
import difflib
import fnmatch
import os
import re
import threading
import weakref
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any

import onnxruntime

import tensortap
from tensortap._base.guard import guard
from tensortap._core import failure
from tensortap.errors.status import Status, StatusError
from tensortap.integrations.onnxruntime import logs
from tensortap.logs.emit import Location

_HEAD = re.compile(r"\[ONNXRuntimeError\] : \d+ : (\w+) : ")
_MISSING_INPUT = "Required inputs ("  # a ValueError, from the Python side
_SEARCHED = 4096
# The first to give a field wins. Nested graphs repeat the first one, the innermost node last.
_FIELDS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"\A.*while running (?P<operator>\S+) node\. Name:'(?P<node_name>[^']*)'",
        r"implementation for (?P<operator>[\w.]+)\(\d+\) node with name '(?P<node_name>[^']*)'",
        r"Node \((?P<node_name>[^)]*)\) Op \((?P<operator>[\w.]+)\)",
        r'In Node, \("(?P<node_name>[^"]*)", (?P<operator>[\w.]+),',
        r"of operator \((?P<operator>[\w.]+)\) in node \((?P<node_name>[^)]*)\)",
        r"Optype \((?P<operator>[\w.]+)\) bound to .* in node \((?P<node_name>[^)]*)\)",
        r"No Op registered for (?P<operator>[\w.]+)",
        r":(?P<operator>\w+)\(-?\d+\) is not a registered function/op",
        r"(?:rank|dimensions) for input: (?P<input_name>\S+)",
        r"Invalid input name: (?P<input_name>\S+)",
        r"Required inputs \(\['(?P<input_name>[^']*)'",
    )
]


class Explained:
    """An exception of ONNX Runtime that leaves this block has a Status, and is otherwise as it was.

    ONNX Runtime logs many failures before it raises them. Those lines do not count as errors.
    """

    def __enter__(self) -> None:
        self._lines: list[logs.Line] = []
        self._token = logs.held.set(self._lines)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        logs.held.reset(self._token)
        if error is None and not self._lines:
            return
        with guard:
            explained = error is not None and _is_from_runtime(error)
            if error is not None and explained and failure.status_of(error) is None:
                place = self._lines[0].location if self._lines else None
                failure.attach(error, status_from(str(error), place))
            for line in self._lines:
                line.record(echo=explained)


def error_from(message: str) -> StatusError:
    """For an asynchronous run, whose failure is only text."""
    return StatusError(status_from(message))


def status_from(message: str, location: Location | None = None) -> Status:
    if head := _HEAD.search(message):
        code, message = head[1], message[: head.start()] + message[head.end() :]
    else:
        code = "INVALID_ARGUMENT" if message.startswith(_MISSING_INPUT) else "FAIL"
    fields: dict[str, str] = {}
    for pattern in _FIELDS:
        if found := pattern.search(message[:_SEARCHED]):
            fields = found.groupdict() | fields
    return Status(
        code,
        message.strip(),
        file=location.file if location else None,
        line=location.line if location else None,
        function=location.function if location else None,
        node_name=fields.get("node_name") or None,
        operator=fields.get("operator"),
        input_name=fields.get("input_name"),
    )


def _is_from_runtime(error: BaseException) -> bool:
    if type(error).__module__.startswith("onnxruntime."):
        return True
    # Runs with an IOBinding raise a plain RuntimeError.
    message = error.args[0] if type(error) in (RuntimeError, ValueError) and error.args else None
    return isinstance(message, str) and (
        message.startswith((_MISSING_INPUT, "Error in execution: ")) or bool(_HEAD.search(message))
    )


_options_lock = threading.Lock()
_blueprints: "weakref.WeakKeyDictionary[Any, Blueprint]" = weakref.WeakKeyDictionary()


def blueprint_of(session: Any) -> "Blueprint":
    """The first call notes the state of the session's file, so make it right after the load."""
    return _blueprints.setdefault(session, Blueprint(session))


class Blueprint:
    """Where a session's model came from. ONNX Runtime has no public way to ask."""

    def __init__(self, session: Any) -> None:
        path = getattr(session, "_model_path", None)
        self._path: str | None = os.path.abspath(path) if path else None
        self._bytes: bytes | None = getattr(session, "_model_bytes", None)
        self._stamp = self._file_stamp()

    def matching(self, patterns: Iterable[str]) -> list[str]:
        """The values that nodes give and that match a name or a shell pattern, in graph order."""
        graph = self._model().graph
        outputs = {output.name for output in graph.output}
        values = [name for node in graph.node for name in node.output if name]
        chosen: set[str] = set()
        for pattern in patterns:
            found = {one for one in values if one == pattern or fnmatch.fnmatchcase(one, pattern)}
            if not found:
                near = difflib.get_close_matches(pattern, values) or values[:3]
                raise ValueError(f"no value matches {pattern!r}; names look like {', '.join(near)}")
            chosen |= found
        return [name for name in values if name in chosen and name not in outputs]

    def build(self, session: Any, values: Sequence[str], *, profile_prefix: str = "") -> Any:
        """Load a twin of `session` that also gives `values`."""
        source = self._source()
        if values:
            model = self._model()
            for name in values:
                model.graph.output.add(name=name)
            source = model.SerializeToString()
        # Options cannot be copied, and only the caller's own object has its custom operators.
        options = getattr(session, "_sess_options_initial", None) or session.get_session_options()
        changes = {
            "enable_profiling": bool(profile_prefix),
            "profile_file_prefix": profile_prefix,
            "optimized_model_filepath": "",  # or the twin would overwrite the session's
        }
        chosen = session.get_provider_options()
        providers = [(name, chosen.get(name, {})) for name in session.get_providers()]
        with _options_lock, contextlib.ExitStack() as undo, Explained():
            for name, value in changes.items():
                undo.callback(setattr, options, name, getattr(options, name))
                setattr(options, name, value)
            if values and self._path and _has_external_data(model):
                _lend_folder(options, os.path.dirname(self._path), undo)
            return onnxruntime.InferenceSession(source, options, providers, enable_fallback=0)

    def _source(self) -> str | bytes:
        source = self._path or self._bytes
        if source is None:
            raise ValueError("this session was not made from a file or bytes, so it has no twin")
        if self._stamp is None or self._file_stamp() != self._stamp:
            raise ValueError(f"{self._path} has changed or gone since the session was loaded")
        return source

    def _model(self) -> Any:
        try:
            import onnx
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "intermediates need the onnx package: pip install onnx"
            ) from error
        source = self._source()
        if source[4:8] == b"ORTM" or (isinstance(source, str) and source.endswith(".ort")):
            raise ValueError("intermediates need a model in ONNX format, not in ORT format")
        if isinstance(source, bytes):
            return onnx.load_model_from_string(source)
        return onnx.load_model(source, format="protobuf", load_external_data=False)

    def _file_stamp(self) -> tuple[int, ...] | None:
        if self._path is None:
            return ()
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


def _lend_folder(options: Any, folder: str, undo: contextlib.ExitStack) -> None:
    """Say where the weights are. Left there, it would give the options' next model these ones."""
    key = logs.EXTERNAL_DATA_FOLDER
    with contextlib.suppress(RuntimeError):  # It has no such entry.
        if options.get_session_config_entry(key):
            return
    undo.callback(logs.follow())
    undo.callback(options.add_session_config_entry, key, "")  # An entry cannot be removed.
    options.add_session_config_entry(key, folder)


def _has_external_data(model: Any) -> bool:
    return any(tensor.data_location == tensor.EXTERNAL for tensor in model.graph.initializer)


def open_session(path: str | os.PathLike[str], providers: Any, options: Any) -> Any:
    providers = [providers] if isinstance(providers, str) else providers
    # ONNX Runtime takes a malformed list for a provider that failed, and goes on with the CPU.
    if not (isinstance(providers, Sequence | None) and all(map(_is_provider, providers or ()))):
        raise TypeError(f"providers must be a list of names or (name, dict), not {providers!r}")
    stop_following = logs.follow()
    try:
        with Explained():
            # Absolute, so that a twin can be loaded after the program has changed its directory.
            session = onnxruntime.InferenceSession(os.path.abspath(path), options, providers)
    finally:
        stop_following()
    wanted = [one if isinstance(one, str) else one[0] for one in providers or ()]
    warn_of_fallback(wanted, session.get_providers())
    return session


def _is_provider(one: object) -> bool:
    if isinstance(one, tuple):
        return len(one) == 2 and isinstance(one[0], str) and isinstance(one[1], dict)
    return isinstance(one, str)


def warn_of_fallback(wanted: Sequence[str], active: Sequence[str]) -> None:
    if missing := [provider for provider in wanted if provider not in active]:
        tensortap.logger(logs.CATEGORY).warning(
            "ONNX Runtime could not use %s and fell back to %s; this build has %s",
            ", ".join(missing),
            ", ".join(active),
            ", ".join(onnxruntime.get_available_providers()),
        )
