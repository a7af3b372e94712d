"""Chooses which modules of a torch model to probe."""

import fnmatch
import itertools
import weakref
from collections import Counter
from collections.abc import Container, Iterable

import torch
from torch import nn

from tensortap.tensors.probes.layout import DTYPES, DType
from tensortap.tensors.slots import MODEL
from tensortap_proto.attributes import OUTPUT_BLOCK

_SPARE_SLOTS = 320  # for `observe`, and for a look inside one block
_MOST_INNER, _MOST_OUTSIDE = 96, 32
_MOST_LIVE_LEAVES = 512
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # these are never called


class Plan:
    """The modules of a model that get probes, and the blocks that they belong to."""

    def __init__(
        self,
        model: nn.Module,
        *,
        leaves: bool = False,
        patterns: Iterable[str] | None = None,
        children: Container[str] | None = None,
    ) -> None:
        """`children` names the model's children to look in, if not all."""
        model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
        self.model_name = type(model).__name__
        # Weak, so that a watch never keeps a model's weights in memory.
        self.model = weakref.proxy(model)
        self.modules = weakref.WeakValueDictionary(
            (name.replace("._orig_mod", ""), module)
            for name, module in model.named_modules()
            if name
            and not isinstance(module, _CONTAINERS)
            and (children is None or name.partition(".")[0] in children)
        )
        if any(
            isinstance(module, torch.jit.ScriptModule) for module in (model, *self.modules.values())
        ):
            raise TypeError("watch() cannot hook TorchScript; use observe() on the outputs")
        blocks = set(_blocks(model) or _called_children(model))
        blocks |= {getattr(block, "_orig_mod", block) for block in blocks}
        self._blocks = [name for name, module in self.modules.items() if module in blocks]
        chosen = set(self._blocks if patterns is None else self._matching(patterns))
        if leaves:
            chosen.update(name for name, module in self.modules.items() if is_leaf(module))
        self._chosen = chosen
        self.layers = [name for name in self.modules if name in chosen]
        others = (name for name, m in self.modules.items() if name not in chosen and is_leaf(m))
        # What a live setting can add. Tables cannot grow, so their slots are set aside now.
        self.live_leaves = list(itertools.islice(others, _MOST_LIVE_LEAVES))
        # What a method other than `forward` calls: the children, and the modules around blocks.
        around = {
            name.rsplit(".", up)[0] for name in self._blocks for up in range(1, name.count(".") + 1)
        }
        self.parts = [
            name
            for name in self.modules
            if (name in around or "." not in name)
            and name not in chosen
            and name not in self._blocks
        ]
        self._norms: dict[str, list[str]] = {}
        for name, module in self.modules.items():
            kind = type(module).__name__  # At inference a batch norm is linear, and hides nothing.
            if "Norm" in kind and "Batch" not in kind and is_leaf(module):
                self._norms.setdefault(self.block_of(name), []).append(name)
        norms = sum(len(self.norms_in(name)) for name in self.layers)
        standing = 2 * (len(self.layers) + len(self.parts)) + norms
        self.capacity = standing + len(self.live_leaves) + _SPARE_SLOTS

    def block_of(self, name: str) -> str:
        if name == MODEL:
            return OUTPUT_BLOCK
        return next((block for block in self._blocks if _within(name, block)), name)

    def stack_of(self, name: str) -> str:
        """The list, or other parent, of a layer's block."""
        return self.block_of(name).rpartition(".")[0]

    def norms_in(self, block: str) -> list[str]:
        """Those that have no probe of their own."""
        return [name for name in self._norms.get(block, ()) if name not in self._chosen]

    def around(self, suspect: str) -> list[str]:
        """The modules that can have spoiled a layer's output.

        Those are its own, and the nearest leaves in no layer, such as an embedding or a head.
        """
        names = list(self.modules)
        inner = [name for name in names if _within(name, suspect)]
        if suspect in self.parts:  # Its layers were sound, and its last modules are the suspects.
            inner = [name for name in reversed(inner) if self.block_of(name) not in self._blocks]
        outside = [
            index
            for index, name in enumerate(names)
            if is_leaf(self.modules[name]) and not any(_within(name, one) for one in self.layers)
        ]
        place = names.index(suspect) if suspect in self.modules else len(names)
        outside.sort(key=lambda index: abs(index - place))
        return inner[:_MOST_INNER] + [names[index] for index in outside[:_MOST_OUTSIDE]]

    def dtypes(self) -> dict[str, set[DType]]:
        """By device, the dtypes that the layers are likely to give."""
        found: dict[str, set[DType]] = {}
        for tensor in itertools.chain(self.model.parameters(), self.model.buffers()):
            if tensor.device.type in ("cpu", "cuda"):
                dtypes = found.setdefault(str(tensor.device), {DTYPES["float32"]})
                dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
                if dtype and dtype.floating:
                    dtypes.add(dtype)
        return found

    def _matching(self, patterns: Iterable[str]) -> Iterable[str]:
        for pattern in patterns:
            matches = [name for name in self.modules if fnmatch.fnmatchcase(name, pattern)]
            if not matches:
                examples = ", ".join(self._blocks[:3])
                raise ValueError(f"no module matches {pattern!r}; names look like {examples}")
            yield from matches


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _within(name: str, ancestor: str) -> bool:
    return name == ancestor or name.startswith(f"{ancestor}.")


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost module lists, or else siblings of one composite class."""
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return []  # It computes a weight, as for weight_norm.
    classes = Counter(type(child) for child in module.children())
    found = []
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, _CONTAINERS):
            found.append(child)
        elif inner := _blocks(child):
            found += inner
        elif classes[type(child)] > 1 and not is_leaf(child) and not isinstance(child, _CONTAINERS):
            found.append(child)
    return found


def _called_children(module: nn.Module) -> list[nn.Module]:
    return [
        called
        for child in module.children()
        for called in (_called_children(child) if isinstance(child, _CONTAINERS) else [child])
    ]
