"""Watches the models of a program that does not know tensortap.

A torch model is known by its `eval()`, which is called on the whole model once it is built and
before it is compiled. So nothing is added to the calls of modules that are not watched.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tensortap._base.compiling import is_compiling
from tensortap._base.guard import count, guard, warn_once
from tensortap.integrations.launch.imports import after_import
from tensortap.models.registry import Model, uncompiled

if TYPE_CHECKING:
    from tensortap.tensors.watching import Watch

_MOST_MODELS = 64  # A program may call eval() on each layer.

# Each model that is watched from here, with the devices and dtypes that its probes were built for.
_found: weakref.WeakKeyDictionary[Any, tuple[Watch, set[object]]] = weakref.WeakKeyDictionary()
_programs_own: weakref.WeakSet[Any] = weakref.WeakSet()
_in_train = ContextVar("tensortap.in_train", default=False)


def install() -> None:
    after_import("torch", _find_modules)
    after_import("onnxruntime", _find_sessions)
    after_import("tensortap.tensors.watching", _yield_to_program)


def _find_modules(torch: ModuleType) -> None:
    _after_eval(torch.nn.Module)
    _after(torch.nn.Module, "_apply", _follow_move)  # under to(), cuda() and half()
    # TorchScript refuses hooks. Not jit.script itself, which looks at its caller's frame.
    script = torch.jit._recursive.create_script_module

    @functools.wraps(script)
    def script_unwatched(module: Any, *args: Any, **kwargs: Any) -> Any:
        _release_overlapping(module)
        return script(module, *args, **kwargs)

    torch.jit._recursive.create_script_module = script_unwatched


def _find_sessions(onnxruntime: ModuleType) -> None:
    _after(onnxruntime.InferenceSession, "__init__", _consider_session)


def _after(owner: type, method: str, react: Callable[[Any], None]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not is_compiling():
            with guard:
                react(self)
        return result

    setattr(owner, method, wrapper)


def _after_eval(module_class: Any) -> None:
    """By the outermost `train(False)`, since transformers' own `eval` calls only that."""
    original = module_class.train

    @functools.wraps(original)
    def train(self: Any, mode: bool = True) -> Any:
        if is_compiling() or _in_train.get():
            return original(self, mode)
        token = _in_train.set(True)
        try:
            result = original(self, mode)
        finally:
            _in_train.reset(token)
        if not mode:
            with guard:
                _consider(self)
        return result

    module_class.train = train


def _consider(model: Any) -> None:
    model = uncompiled(model)
    if not _is_hashable(model) or model in _found or not _placement(model):
        return
    inside = {id(module) for module in model.modules()}
    if any(id(own) in inside for own in _programs_own):
        return
    if any(module is model for outer in (*_found, *_programs_own) for module in _parts(outer)):
        return
    _release(inside)
    _watch(model)


def _follow_move(model: Any) -> None:
    if _is_hashable(model) and model in _found and _found[model][1] != _placement(model):
        _release({id(model)})
        _watch(model)


def _consider_session(session: Any) -> None:
    # Above this are the wrapper and the session's maker, which may be a watch that needs a twin.
    if not sys._getframe(2).f_globals.get("__name__", "").startswith("tensortap."):
        _watch(session)


def _watch(model: Any) -> None:
    from tensortap.tensors import watching

    if len(_found) >= _MOST_MODELS:
        reason = f"{_MOST_MODELS} models are watched already"
    else:
        try:
            watch = watching.watch.__wrapped__(model)  # type: ignore[attr-defined]
        except (TypeError, ValueError) as error:
            reason = str(error)
        else:
            _found[model] = watch, _placement(model)
            return
    count("run.unwatched_models")
    warn_once(("run", reason), f"tensortap does not watch {type(model).__name__}: {reason}")


def _yield_to_program(watching: Any) -> None:
    """The program's own `watch` replaces ours, or each anomaly would be reported twice."""
    original = watching.watch

    @functools.wraps(original)
    def watch(model: Any, **options: Any) -> Any:
        target = uncompiled(model.instance if isinstance(model, Model) else model)
        _release_overlapping(target)
        result = original(model, **options)
        if _is_hashable(target):
            _programs_own.add(target)
        return result

    watching.watch = watch


def _release_overlapping(model: Any) -> None:
    with guard:
        inside = {id(part) for part in _parts(model)}
        _release(inside | {id(outer) for outer in _found if id(model) in map(id, _parts(outer))})


def _release(ids: set[int]) -> None:
    for model in [model for model in _found if id(model) in ids]:
        _found.pop(model)[0].close()


def _parts(model: Any) -> list[Any]:
    return list(model.modules()) if hasattr(model, "modules") else [model]


def _placement(model: Any) -> set[object]:
    if not hasattr(model, "parameters"):
        return set()
    tensors = itertools.chain(model.parameters(), model.buffers())
    return {(tensor.device, tensor.dtype) for tensor in tensors}


def _is_hashable(model: object) -> bool:
    return type(model).__hash__ is not None  # A dataclass is not.
