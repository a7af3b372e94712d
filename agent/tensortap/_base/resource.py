"""Who this worker is: service, instance, host, pod, rank and GPU."""

import os
import socket
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensortap._base import env, gpus
from tensortap._base.guard import Guard, guard
from tensortap._base.values import clean_attributes
from tensortap_proto import __version__
from tensortap_proto import attributes as names

_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


@dataclass(frozen=True, slots=True)
class Identity:
    """A worker's resource, apart from what changes in a forked child."""

    shared: Mapping[str, Any]
    instance_id: str | None  # None: a random one
    pid: int
    assignment: gpus.Assignment | None = None  # None where there is no GPU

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
        names.RANK: gpus.launcher_number(*_RANKS),
    }
    assignment = None
    with guard:  # The bindings come in many versions, and none may stop the worker.
        own, uuids = _gpu(chosen.get(names.GPU_ID))
        detected.update(own)
        if uuids is not None:
            assignment = gpus.Assignment(uuids, is_named_by_user=names.GPU_ID in chosen)
        if own and str(chosen.get(names.GPU_ID)).startswith("GPU-"):
            del chosen[names.GPU_ID]  # NVML's spelling is the one in heartbeats and Xids.
    shared = clean_attributes({**_standard(), **detected, **chosen})
    return Identity(shared, chosen.get(names.SERVICE_INSTANCE_ID) or None, os.getpid(), assignment)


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


def _gpu(named: object) -> tuple[dict[str, Any], list[str] | None]:
    """Return the attributes of the worker's own GPU, and the UUIDs of those to watch."""
    try:
        import pynvml  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ImportError:
        return {}, None
    try:
        pynvml.nvmlInit()
        try:
            return _describe_gpu(pynvml, named)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:  # No driver.
        return {}, None


def _describe_gpu(nvml: Any, named: object) -> tuple[dict[str, Any], list[str] | None]:
    certain = sorted(gpus.probed)
    if isinstance(named, str) and named.startswith(("GPU-", "MIG-")):
        certain = [named]
    if certain:
        own, uuids = gpus.find(nvml, certain[0]) if len(certain) == 1 else None, certain
    elif (shown := gpus.visible(nvml)).devices:
        own, uuids = gpus.own(shown), [each.uuid for each in shown.devices if each]
    else:
        return {}, None
    if own is None:  # To name no GPU is better than to blame the wrong one.
        return {}, uuids
    return gpus.attributes(nvml, own), [own.uuid]
