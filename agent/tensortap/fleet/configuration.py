"""Reads the process's configuration, and puts it and the models' into heartbeats.

This runs on the agent's thread, so it imports nothing and calls nothing that reaches CUDA.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from tensortap._base.guard import guard
from tensortap._base.redaction import redact
from tensortap._core import configuration
from tensortap._core.configuration import flatten
from tensortap._core.models import registry
from tensortap_proto.fleet_pb2 import Configuration, Heartbeat, Model

_LIBRARIES = (
    *("accelerate", "aiter", "bitsandbytes", "compressed_tensors", "deep_gemm", "diffusers"),
    *("flash_attn", "flashinfer", "numpy", "onnxruntime", "peft", "safetensors", "sgl_kernel"),
    *("sentence_transformers", "sglang", "tensorrt", "tensorrt_llm", "tokenizers", "torch"),
    *("torchao", "torchvision", "transformer_engine", "transformers", "triton", "vllm"),
    *("xformers", "xgrammar"),
)
_VARIABLES = (
    *("CUBLAS_", "CUDA_", "CUDNN_", "DNNL_", "FLASHINFER_", "NCCL_", "NVIDIA_", "ONEDNN_", "ORT_"),
    *("PYTORCH_", "SGLANG_", "TORCH_", "TRITON_", "VLLM_"),
)
_SWITCHES = {"0": 0, "1": 1, "false": 0, "true": 1}
_VERSION = re.compile(r"\d[\w.+!-]{0,63}", re.ASCII)
_WHEEL = re.compile(r"nvidia_(cublas|cudnn|nccl)(?:_cu\d+)?-(.+)\.dist-info")
_DRIVER = Path("/sys/module/nvidia/version")
_MAX_SETTINGS = 800  # of one configuration
_MAX_BYTES = 32 * 1024  # Past so many in one heartbeat, the other settings wait for the next.


class Configurations:
    """Describes the process and its models, each with its settings only until they are sent."""

    def __init__(self) -> None:
        self._latest: dict[object, tuple[Mapping[str, str], Configuration]] = {}
        self._flags: dict[str, str] = {}
        self._changes: Counter[str] = Counter()

    def describe(self, heartbeat: Heartbeat, *, sent: Container[int]) -> None:
        held: dict[object, dict[str, str]] = {None: self._of_process()}
        for (name, version), found in registry.settings().items():
            held[redact(name), redact(version or "")] = dict(sorted(found.items()))
        owners: list[tuple[Heartbeat | Model, object]] = [(heartbeat, None)]
        owners += ((model, (model.name, model.version)) for model in heartbeat.models)
        latest, listed, size = {}, set(), 0
        for owner, key in owners:
            # What is known from before is all that a goodbye has of a closed watch.
            settings, known = held.get(key), self._latest.get(key)
            if settings and (known is None or known[0] != settings):
                known = settings, _message(settings)
            if known:
                _, message = latest[key] = known
                owner.configuration.digest = digest = message.digest
                if digest not in sent and digest not in listed and size < _MAX_BYTES:
                    owner.configuration.CopyFrom(message)
                    listed.add(digest)
                    size += message.ByteSize()
        self._latest = latest if heartbeat.models else self._latest | latest

    def _of_process(self) -> dict[str, str]:
        found: dict[str, str] = {}
        with guard:
            found |= _versions()
            found |= _environment()
            found |= self._steady(_torch_flags())
        return {**found, **configuration.noted}

    def _steady(self, flags: dict[str, str]) -> dict[str, str]:
        """Without those that the program turns on and off, whose value at one moment is chance."""
        self._changes.update(
            name for name, value in self._flags.items() if flags.get(name) != value
        )
        self._flags = flags
        return {name: value for name, value in flags.items() if self._changes[name] < 2}


def _message(settings: Mapping[str, str]) -> Configuration:
    pairs = [(redact(name), redact(value)) for name, value in settings.items()][:_MAX_SETTINGS]
    digest = hashlib.blake2b(repr(sorted(pairs)).encode(), digest_size=8).digest()
    return Configuration(digest=int.from_bytes(digest), settings=dict(pairs))


def _loaded(name: str) -> Mapping[str, Any]:
    """A module's names, once it is imported. An ordinary look-up would make a lazy one import."""
    names: Mapping[str, Any] = {}
    with contextlib.suppress(AttributeError):
        names = object.__getattribute__(sys.modules.get(name), "__dict__")
    return {} if getattr(names.get("__spec__"), "_initializing", False) else names


def _versions() -> dict[str, str]:
    found: dict[str, object] = {"python": "{}.{}.{}".format(*sys.version_info), "driver": _driver()}
    for library in _LIBRARIES:
        names = _loaded(library)
        # Transformers keeps its own among the `_objects` of its lazy module.
        found[library] = names.get("__version__") or names.get("_objects", {}).get("__version__")
    if _loaded("torch"):
        found |= _beside_torch()
    versions = ((name, str(version)) for name, version in found.items())
    return {f"version.{name}": version for name, version in versions if _VERSION.fullmatch(version)}


@functools.cache
def _driver() -> str | None:
    with contextlib.suppress(OSError):
        return _DRIVER.read_text().strip()
    return None


@functools.cache
def _beside_torch() -> dict[str, object]:
    """NVIDIA's libraries: the wheels beside torch, or else the versions that it was built with."""
    torch, build = sys.modules["torch"], _loaded("torch.version")
    found = {"cuda": build.get("cuda"), "rocm": build.get("hip")}
    with contextlib.suppress(AttributeError):
        found["cudnn"] = "{}.{}.{}".format(*torch._C._cudnn.getCompileVersion())
    with contextlib.suppress(AttributeError):
        found["nccl"] = "{}.{}.{}".format(*torch.cuda.nccl.version())
    with contextlib.suppress(OSError, AttributeError, TypeError):
        wheels = map(_WHEEL.fullmatch, sorted(os.listdir(Path(str(torch.__file__)).parents[1])))
        found |= {wheel[1]: wheel[2] for wheel in wheels if wheel}
    return found


def _environment() -> dict[str, str]:
    """Only switches and choices show: a launcher gives each worker its own numbers."""
    given = {name: os.environ.get(name, "") for name in os.environ if name.startswith(_VARIABLES)}
    values = {name: _SWITCHES.get(text.lower(), text) for name, text in given.items() if text}
    return flatten("env", values)


def _torch_flags() -> dict[str, str]:
    """These getters only read a global of torch's."""
    flags: dict[str, object] = {}
    native: Any = _loaded("torch").get("_C")
    with contextlib.suppress(AttributeError):
        flags["deterministic"] = native._get_deterministic_algorithms()
        flags["cudnn_benchmark"] = native._get_cudnn_benchmark()
        if precision := getattr(native, "_get_fp32_precision_getter", None):
            # The older getters warn or raise in a program that uses the newer setters.
            cuda, cudnn = precision("cuda", "matmul"), precision("cuda", "conv")
            flags["cpu_matmul_precision"] = precision("mkldnn", "matmul").replace("none", "ieee")
            flags |= {"matmul_tf32": cuda == "tf32", "cudnn_tf32": cudnn == "tf32"}
        else:
            flags["matmul_tf32"] = native._get_cublas_allow_tf32()
            flags["cudnn_tf32"] = native._get_cudnn_allow_tf32()
        flags["matmul_fp16_accumulation"] = native._get_cublas_allow_fp16_accumulation()
    return flatten("torch", flags)
