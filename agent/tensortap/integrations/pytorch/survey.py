"""Learns from a model's first eager calls what its tree of modules does not say.

A compiled graph cannot take probes later. There, a model whose blocks end in a norm, as BERT's do,
needs `leaves=True` for a finite explosion to show.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from tensortap.integrations.pytorch.plan import Plan, is_leaf
from tensortap.integrations.pytorch.sites import Hook


class _NormOutput(Hook):
    """Remembers the latest result of a block's norms."""

    result: Callable[[], object] | None = None

    def __call__(self, module: Any, arguments: Any, output: Any) -> None:
        if not is_dynamo_compiling() and isinstance(output, torch.Tensor):
            self.result = weakref.ref(output)


class Survey:
    """Finds the layers that feed one another, and the blocks whose output is a norm's.

    Those get `probe_input` called for each of their norms, which would hide an explosion.
    """

    def __init__(self, plan: Plan, trunk: set[str], probe_input: Callable[[str], None]) -> None:
        self._plan, self._trunk, self._probe_input = plan, trunk, probe_input
        self._previous: tuple[str, weakref.ref[torch.Tensor]] | None = None
        self._trials: dict[str, tuple[_NormOutput, list[RemovableHandle]]] = {}

    def visit(self, name: str, arguments: Iterable[Any], output: torch.Tensor | None) -> bool:
        """Call after a layer has run. Return whether to call again after its next run."""
        previous, self._previous = self._previous, None
        if output is not None:
            self._previous = name, weakref.ref(output)
        fed = previous and previous[1]()
        if previous and fed is not None and any(one is fed for one in arguments):
            self._join_trunk(previous[0])
            if "." in name and self._plan.stack_of(name) == self._plan.stack_of(previous[0]):
                self._join_trunk(name)

        norms = self._plan.norms_in(name)
        if trial := self._trials.pop(name, None):
            for handle in trial[1]:
                handle.remove()
            if output is not None and trial[0].result and trial[0].result() is output:
                for norm in norms:
                    self._probe_input(norm)
            return False
        modules: list[nn.Module] = [self._plan.modules[norm] for norm in norms]
        hook = _NormOutput()
        self._trials[name] = hook, [one.register_forward_hook(hook) for one in modules]
        return True

    def _join_trunk(self, name: str) -> None:
        """Not what is inside a block, as an idle expert is, nor a ReLU or the pooling after it."""
        module = self._plan.modules[name]
        stock = type(module).__module__.startswith("torch.nn.") and is_leaf(module)
        passive = stock and next(module.parameters(), None) is None
        if self._plan.block_of(name) == name and not passive:
            self._trunk.add(name)

    def close(self) -> None:
        while self._trials:
            for handle in self._trials.popitem()[1][1]:
                handle.remove()
