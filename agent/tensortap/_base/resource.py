"""Who this worker is: service, instance, host, pod, replica, role, rank and GPU."""

import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensortap._base import distributed, env, gpus
from tensortap._base.guard import Guard, guard
from tensortap._base.values import clean_attributes
from tensortap_proto import __version__, replicas
from tensortap_proto import attributes as names

_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


@dataclass(frozen=True, slots=True)
class Identity:
    """A worker's resource, apart from what changes in a forked child."""

    shared: Mapping[str, Any]
    instance_id: str | None  # None: a new one
    pid: int
    assignment: gpus.Assignment | None = None  # None where there is no GPU
    arguments: Mapping[str, object] = field(default_factory=dict)  # that it was detected with

    def attributes(self) -> dict[str, Any]:
        """Return the resource of the calling process."""
        pid = os.getpid()
        if self.instance_id is None:
            instance_id = new_instance_id()
        else:
            instance_id = self.instance_id if pid == self.pid else f"{self.instance_id}-{pid}"
        own = {names.SERVICE_INSTANCE_ID: instance_id, names.PROCESS_PID: pid}
        if pid != self.pid and names.ROLE in self.shared:
            own[names.ROLE] = replicas.CHILD
        return {**self.shared, **own}


def place() -> str:
    """Return the name of the pod, or else of the host."""
    return _pod_name() or socket.gethostname()


def new_instance_id() -> str:
    """It says where the worker is. The random part tells apart the restarts of a container."""
    return f"{place()}-{os.getpid()}-{os.urandom(4).hex()}"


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
        **distributed.attributes(place()),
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
    instance_id = chosen.get(names.SERVICE_INSTANCE_ID) or None
    return Identity(shared, instance_id, os.getpid(), assignment, dict(arguments))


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
