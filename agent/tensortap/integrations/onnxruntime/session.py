"""Opens ONNX Runtime sessions, and shadow sessions of them.

A session cannot give values that were not outputs when it was made, nor start its profiler later.
A shadow session is a second load of its model that can.

The model is then in memory twice, and the session's own profiler misses the runs that go to the
shadow. A value that has become an output cannot be fused away, which slows the run and can change
its last bits. The model must be in ONNX format, not ORT format. Its files and SessionOptions must
be as they were at the load, and no other thread may load with those options meanwhile.
"""

import contextlib
import difflib
import fnmatch
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import onnxruntime

from tensortap.integrations.onnxruntime import logs
from tensortap.integrations.onnxruntime.errors import ErrorScope
from tensortap.logs.logger import logger

# True while tensortap itself opens a session, which `tensortap run --watch` then leaves alone.
is_ours = ContextVar("tensortap.onnxruntime.is_ours", default=False)

_options_lock = threading.Lock()
_sources: "weakref.WeakKeyDictionary[Any, SessionSource]" = weakref.WeakKeyDictionary()


def source_of(session: Any) -> "SessionSource":
    """The first call notes the state of the session's file, so make it right after the load."""
    return _sources.setdefault(session, SessionSource(session))


class SessionSource:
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
        """Load a shadow of `session` that also gives `values`."""
        source = self._file_or_bytes()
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
            "optimized_model_filepath": "",  # or the shadow session would overwrite the session's
        }
        chosen = session.get_provider_options()
        providers = [(name, chosen.get(name, {})) for name in session.get_providers()]
        with _options_lock, contextlib.ExitStack() as undo, ErrorScope():
            for name, value in changes.items():
                undo.callback(setattr, options, name, getattr(options, name))
                setattr(options, name, value)
            if values and self._path and _has_external_data(model):
                _lend_folder(options, os.path.dirname(self._path), undo)
            return _new_session(source, options, providers, enable_fallback=0)

    def _file_or_bytes(self) -> str | bytes:
        source = self._path or self._bytes
        if source is None:
            raise ValueError("this session was not made from a file or bytes, so cannot load again")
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
        source = self._file_or_bytes()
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
        with ErrorScope():
            # Absolute, so that a shadow session can be loaded from any working directory.
            session = _new_session(os.path.abspath(path), options, providers)
    finally:
        stop_following()
    wanted = [one if isinstance(one, str) else one[0] for one in providers or ()]
    warn_of_fallback(wanted, session.get_providers())
    return session


def _new_session(*arguments: Any, **keywords: Any) -> Any:
    token = is_ours.set(True)
    try:
        return onnxruntime.InferenceSession(*arguments, **keywords)
    finally:
        is_ours.reset(token)


def _is_provider(one: object) -> bool:
    if isinstance(one, tuple):
        return len(one) == 2 and isinstance(one[0], str) and isinstance(one[1], dict)
    return isinstance(one, str)


def warn_of_fallback(wanted: Sequence[str], active: Sequence[str]) -> None:
    if missing := [provider for provider in wanted if provider not in active]:
        logger(logs.CATEGORY).warning(
            "ONNX Runtime could not use %s and fell back to %s; this build has %s",
            ", ".join(missing),
            ", ".join(active),
            ", ".join(onnxruntime.get_available_providers()),
        )
