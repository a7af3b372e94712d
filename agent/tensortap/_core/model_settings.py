"""The settings of a torch module or of an ONNX Runtime session."""

import weakref
from typing import Any

from tensortap._core.configuration import flatten

_QUANTIZERS = ("torch.ao", "torchao", "bitsandbytes", "optimum.quanto")
_SESSION_OPTIONS = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "execution_mode",
    "graph_optimization_level",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "use_deterministic_compute",
)


class ModuleSettings:
    """Walks a module once, on the program's thread, and keeps a few places to look at again.

    So a later `half()` or `eval()` shows, though the agent's thread never walks the module.
    """

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)
        self._config: Any = None
        # One weight of each dtype and device. By its owner: torch cannot swap a weakly held tensor.
        places: dict[object, tuple[weakref.ref[Any], str]] = {}
        packages = set()
        for part in module.modules():
            packages.add(type(part).__module__)
            if self._config is None and hasattr(vars(part).get("config"), "model_type"):
                self._config = part.config  # Transformers'
            for name, weight in part._parameters.items():
                if weight is not None:
                    packages.add(type(weight).__module__)
                    places.setdefault((weight.dtype, weight.device), (weakref.ref(part), name))
        self._places = list(places.values())
        self._quantizers = [
            library.replace(".", "_")
            for library in _QUANTIZERS
            if any(package.startswith(library) for package in packages)
        ]

    def read(self) -> dict[str, str]:
        found = _of_transformers("model", self._config) if self._config is not None else {}
        own: dict[str, object] = {}
        if (module := self._module()) is not None:
            own = {"class": type(module).__name__, "training": module.training}
        weights: list[Any] = [
            getattr(owner(), "_parameters", {}).get(name) for owner, name in self._places
        ]
        if weights and all(weight is not None for weight in weights):  # or else it was rebuilt
            own["dtype"] = sorted({str(one.dtype).removeprefix("torch.") for one in weights})
            own["device_type"] = sorted({one.device.type for one in weights})
        own["quantization"] = found.get("model.quantization.quant_method") or self._quantizers
        return found | flatten("model", own)


def _of_transformers(prefix: str, config: Any) -> dict[str, str]:
    given = dict(vars(config))
    for kind in ("attn", "experts"):
        given[f"{kind}_implementation"] = given.get(f"_{kind}_implementation_internal")
    text, quantization = given.get("text_config"), given.get("quantization_config")
    rope = given.get("rope_parameters") or given.get("rope_scaling")
    # The dtype is the checkpoint's. The others say nothing of how the model runs.
    unwanted = ("dtype", "torch_dtype", "transformers_version", "id2label", "label2id")
    opened = ("text_config", "vision_config", "audio_config", "quantization_config")
    found = flatten(prefix, given, omit=(*unwanted, *opened))
    found |= flatten(f"{prefix}.rope_parameters", rope, mappings=2)  # or those of each layer type
    found |= flatten(f"{prefix}.quantization", getattr(quantization, "__dict__", quantization))
    if prefix == "model" and hasattr(text, "model_type"):
        found |= _of_transformers("model.text", text)
    return found


def of_session(session: Any) -> dict[str, str]:
    options, providers = session.get_session_options(), session.get_providers()
    values = {name: getattr(options, name, None) for name in _SESSION_OPTIONS}
    plain = {name: getattr(value, "name", value) for name, value in values.items()}  # for enums
    found = flatten("model", {**plain, "providers": providers})
    for provider, given in session.get_provider_options().items():
        typed = {name: int(text) if text.isdecimal() else text for name, text in given.items()}
        found |= flatten(f"model.{provider.removesuffix('ExecutionProvider')}", typed)
    return found
