"""`watch` and `observe`, which choose the adapter for a model's or a tensor's runtime."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from tensortap._base.compiling import is_compiling
from tensortap._core.models import Model, is_module, is_session, uncompiled
from tensortap.integrations.launch import discovery
from tensortap.tensors.anomaly import Anomaly
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.observe import observe_now
from tensortap.tensors.watch import Options, Watch


def watch(
    model: Any,
    *,
    name: str | None = None,
    version: str | None = None,
    leaves: bool = False,
    modules: Iterable[str] | None = None,
    intermediates: Iterable[str] | None = None,
    every: int = 1,
    statistics: Iterable[str] | None = None,
    on_anomaly: Callable[[Anomaly], object] | None = None,
    explosion: float | None = 100.0,
    overflow: float | None = 0.75,
    window: float = 10.0,
    checksums: Any = True,
    shard: str | int | None = None,
    canary: bool | Callable[[], object] | None = False,
) -> Watch:
    """Check a torch module's blocks and outputs, or an ONNX Runtime session's, in every step.

    Call it before the model is compiled or captured. It compiles the kernels, so no step does.
    `model` may also be what `models.load` returned.

    name, version: what it is registered as; by default, what `models.load` registered it as.
    leaves: also probe every leaf module.
    modules: probe the modules whose names match these shell patterns, instead of the blocks.
    intermediates: also probe a session's inner values whose names match these shell patterns.
    every: check only every Nth step.
    statistics: the names of those to send for healthy steps; all by default.
    on_anomaly: gets each `Anomaly`, on a thread that ends a step or calls `poll`.
    explosion: how many times its largest magnitude so far a layer may reach; None for no limit.
    overflow: the fraction of the largest fp16 or fp8 value that a layer may reach, or None.
    window: the seconds of healthy steps that one span summarises.
    checksums: whether to keep checking a torch module's parameters, which are read once now;
        or another module, whose parameters to check instead.
    shard: which part of a split model this is, or "" for a whole one. Only equal shards are
        compared. By default, the rank in torch.distributed.
    canary: a function that calls the torch module on a fixed input, or True to have one built for
        a Transformers text model. It runs now and between steps. Give it on all ranks or none.
    """
    loaded = model if isinstance(model, Model) else None
    model = uncompiled(loaded.instance if loaded else model)
    if is_session(model):
        if leaves or modules is not None:
            raise TypeError("leaves and modules are for torch; a session takes intermediates")
        if canary is True or callable(canary):
            raise TypeError("canary is for torch modules")
    elif not is_module(model):
        raise TypeError(
            "watch() takes a torch.nn.Module or an onnxruntime.InferenceSession, "
            f"not {type(model).__name__}"
        )
    elif intermediates is not None:
        raise TypeError("intermediates is for ONNX Runtime; a torch module takes modules")
    if not (isinstance(checksums, bool) or is_module(checksums)):
        raise TypeError(f"checksums must be True, False or a torch module, not {checksums!r}")
    is_function = callable(canary) and not (
        is_module(canary) or inspect.iscoroutinefunction(canary)
    )
    if not (is_function or isinstance(canary, bool | None)):
        raise TypeError(
            "canary must be True or a plain function, as in canary=lambda: model(fixed_input), "
            f"not {type(canary).__name__}"
        )
    options = Options(
        name=name,
        version=version,
        loaded=loaded,
        every=every,
        statistics=statistics,
        on_anomaly=on_anomaly,
        thresholds=Thresholds(explosion=explosion, overflow=overflow),
        window=window,
        shard=shard,
    )
    with discovery.yielding(model):
        if is_session(model):
            from tensortap.integrations.onnxruntime.runs import watch_session

            return watch_session(model, options, intermediates=_listed(intermediates))

        from tensortap.integrations.pytorch.hooks import watch_module

        return watch_module(
            model,
            options,
            leaves=leaves,
            patterns=_listed(modules),
            checksums=checksums,
            canary=canary or False,
        )


def observe(name: str, tensor: Any, *, statistics: Iterable[str] | None = None) -> None:
    """Record a tensor's statistics, as it is now, without waiting for its GPU.

    Inside a watch's step, the tensor becomes one more of its layers. Elsewhere it is one span,
    which holds the `statistics` named. NaN, +Inf and values close to overflow become an issue.
    """
    if is_compiling():
        from tensortap.integrations.pytorch import compiled

        compiled.observe(name, tensor)
    else:
        observe_now(name, tensor, statistics)


def _listed(patterns: Iterable[str] | None) -> list[str] | None:
    if patterns is None:
        return None
    return [patterns] if isinstance(patterns, str) else [str(pattern) for pattern in patterns]
