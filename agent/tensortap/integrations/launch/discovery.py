"""Watches the models of a program that does not know tensortap.

A torch model is known by its `eval()`, which is called on the whole model once it is built and
before it is compiled. So nothing is added to the calls of modules that are not watched.

It is off by default, since it adds hooks, costs time in every step and compiles probes in `eval()`.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tensortap._base.compiling import is_compiling
from tensortap._base.guard import count, guard, warn_once
from tensortap._base.imports import after_import
from tensortap._base.patch import Patch
from tensortap._core.models import is_session, uncompiled

if TYPE_CHECKING:
    from tensortap.tensors.watch import Watch

_MOST_MODELS = 64  # A program may call eval() on each layer.

# Each model that is watched from here, with the devices and dtypes that its probes were built for.
_found: weakref.WeakKeyDictionary[Any, tuple[Watch, set[object]]] = weakref.WeakKeyDictionary()
_programs_own: weakref.WeakSet[Any] = weakref.WeakSet()
_in_train = ContextVar("tensortap.in_train", default=False)
_installed = False


def install() -> None:
    global _installed
    _installed = True
    after_import("torch", _find_modules)
    after_import("onnxruntime", _find_sessions)


@contextlib.contextmanager
def yielding(model: Any) -> Iterator[None]:
    """Close our watch of `model`, which the program watches in this block. Both would report."""
    if _installed:
        _release_overlapping(model)
    yield
    if _installed and _is_hashable(model):
        _programs_own.add(model)


def _find_modules(torch: ModuleType) -> None:
    Patch(torch.nn.Module, "train", _train).apply()
    Patch(torch.nn.Module, "_apply", _apply).apply()  # under to(), cuda() and half()
    # TorchScript refuses hooks. Not jit.script itself, which looks at its caller's frame.
    Patch(torch.jit._recursive, "create_script_module", _script).apply()


def _find_sessions(onnxruntime: ModuleType) -> None:
    Patch(onnxruntime.InferenceSession, "__init__", _open_session).apply()


def _train(train: Callable[..., Any], model: Any, mode: bool = True) -> Any:
    """Watch at the outermost `train(False)`, which is all that transformers' `eval` calls."""
    if is_compiling() or _in_train.get():
        return train(model, mode)
    token = _in_train.set(True)
    try:
        result = train(model, mode)
    finally:
        _in_train.reset(token)
    if not mode:
        with guard:
            _consider(model)
    return result


def _apply(apply: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
    result = apply(model, *arguments, **keywords)
    if not is_compiling():
        with guard:
            _follow_move(model)
    return result


def _script(script: Callable[..., Any], module: Any, *arguments: Any, **keywords: Any) -> Any:
    _release_overlapping(module)
    return script(module, *arguments, **keywords)


def _open_session(
    init: Callable[..., None], session: Any, *arguments: Any, **keywords: Any
) -> None:
    init(session, *arguments, **keywords)
    if not is_compiling():
        with guard:
            from tensortap.integrations.onnxruntime.session import is_ours

            if not is_ours.get():
                _watch(session)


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


def _watch(model: Any) -> None:
    if len(_found) >= _MOST_MODELS:
        reason = f"{_MOST_MODELS} models are watched already"
    else:
        try:
            watch = _new_watch(model)
        except (TypeError, ValueError) as error:
            reason = str(error)
        else:
            _found[model] = watch, _placement(model)
            return
    count("run.unwatched_models")
    warn_once(("run", reason), f"tensortap does not watch {type(model).__name__}: {reason}")


def _new_watch(model: Any) -> Watch:
    from tensortap.tensors.watch import Options

    if is_session(model):
        from tensortap.integrations.onnxruntime.runs import watch_session

        return watch_session(model, Options())
    from tensortap.integrations.pytorch.hooks import watch_module

    return watch_module(model, Options())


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
