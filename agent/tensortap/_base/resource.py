"""Who this worker is: service, instance, host, pod, rank and GPU."""

import os
import socket
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tensortap._base import env
from tensortap._base.guard import Guard, guard
from tensortap._base.values import clean_attributes
from tensortap_proto import __version__
from tensortap_proto import attributes as names

_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


@dataclass(frozen=True, slots=True)
class Identity:
    """A worker's resource, apart from what changes in a forked child."""

    shared: Mapping[str, Any]
    instance_id: str | None  # None: a random one
    pid: int
    gpus: tuple[str, ...] = ()  # the UUID of its own GPU, or else of each that it can see

    def attributes(self) -> dict[str, Any]:
        """Return the resource of the calling process."""
        pid = os.getpid()
        if self.instance_id is None:
            instance_id = str(uuid.uuid4())
        else:
            instance_id = self.instance_id if pid == self.pid else f"{self.instance_id}-{pid}"
        return {**self.shared, names.SERVICE_INSTANCE_ID: instance_id, names.PROCESS_PID: pid}


def detect_identity(arguments: Mapping[str, object]) -> Identity:
    """Arguments beat the environment, which beats detection."""
    chosen: dict[str, Any] = env.pairs(env.first("OTEL_RESOURCE_ATTRIBUTES"))
    if service := env.first("OTEL_SERVICE_NAME"):
        chosen[names.SERVICE_NAME] = service.value
    chosen.update(clean_attributes(arguments))

    detected = {
        "telemetry.sdk.name": "tensortap",
        "telemetry.sdk.version": __version__,
        names.HOST_NAME: socket.gethostname(),
        names.POD_NAME: _pod_name(),
        names.RANK: _launcher_number(_RANKS),
    }
    gpus: tuple[str, ...] = ()
    with guard:  # The bindings come in many versions, and none may stop the worker.
        own, gpus = _gpu()
        detected.update(own)
    shared = clean_attributes({**_standard(), **detected, **chosen})
    return Identity(shared, chosen.get(names.SERVICE_INSTANCE_ID) or None, os.getpid(), gpus)


def _standard() -> Mapping[str, Any]:
    """What OpenTelemetry's SDK would say. It is slow to import, so it only runs detectors."""
    if env.first("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS"):
        with Guard("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS", expected=(Exception,)):
            from opentelemetry.sdk.resources import Resource

            return Resource.create().attributes
    program = os.path.basename(sys.executable or "")
    service = f"unknown_service:{program}" if program else "unknown_service"
    return {"telemetry.sdk.language": "python", names.SERVICE_NAME: service}


def _pod_name() -> str | None:
    if named := env.first("K8S_POD_NAME", "POD_NAME"):
        return named.value
    return socket.gethostname() if env.first("KUBERNETES_SERVICE_HOST") else None


def _launcher_number(variables: tuple[str, ...]) -> int | None:
    # These belong to the launcher, so an odd value is not ours to refuse.
    setting = env.first(*variables)
    return int(setting.value) if setting and setting.value.isdecimal() else None


def _gpu() -> tuple[dict[str, Any], tuple[str, ...]]:
    """Identify the worker's GPU through NVML, which does not initialise CUDA."""
    try:
        import pynvml  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ImportError:
        return {}, ()
    try:
        pynvml.nvmlInit()
        try:
            return _describe_gpu(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:  # No driver, or no such device.
        return {}, ()


def _describe_gpu(nvml: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        visible = [str(index) for index in range(nvml.nvmlDeviceGetCount())]
    else:
        # CUDA ignores everything from the first invalid entry on.
        items = (item.strip() for item in listed.split(","))
        visible = list(takewhile(lambda item: item and not item.startswith("-"), items))
    position = 0 if len(visible) == 1 else _launcher_number(_LOCAL_RANKS)
    if position is None or position >= len(visible):
        # To name no GPU is better than to blame the wrong one.
        return {}, tuple(_uuid(nvml, _handle(nvml, device)) for device in visible)
    handle = _handle(nvml, visible[position])
    own = {
        names.GPU_ID: _uuid(nvml, handle),
        names.GPU_MODEL: nvml.nvmlDeviceGetName(handle),
        names.GPU_DRIVER: nvml.nvmlSystemGetDriverVersion(),
    }
    return own, (own[names.GPU_ID],)


def _handle(nvml: Any, device: str) -> object:
    if device.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(device))
    return nvml.nvmlDeviceGetHandleByUUID(device)


def _uuid(nvml: Any, handle: object) -> str:
    return os.fsdecode(nvml.nvmlDeviceGetUUID(handle))  # Older bindings return bytes.
