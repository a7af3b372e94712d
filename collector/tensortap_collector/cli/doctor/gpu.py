"""The GPUs as the agent sees them through NVML, and whether the probes can be built and run.

The probe runs in a child process, which holds a CUDA context on the first GPU meanwhile.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensortap._base import gpus
from tensortap_collector.cli.doctor import Finding, Verdict, failed, ok, skipped, warning
from tensortap_collector.cli.environment import install_command

_DEVICE = Path("/dev/nvidiactl")
_SLOWEST_START = 30  # seconds; without persistence mode, the driver first wakes every GPU


def check_gpus(*, timeout: float) -> tuple[list[Finding], bool]:
    """The findings, and whether there is a GPU for kernels to run on."""
    findings: list[Finding] = []
    # NVML can block for good on a GPU that is failing.
    thread = threading.Thread(target=lambda: findings.extend(_examine()), daemon=True)
    thread.start()
    thread.join(wait := max(timeout, _SLOWEST_START))
    if thread.is_alive():
        fix = "Look for Xid errors in dmesg, and drain this node."
        return [failed("gpu", f"NVML did not answer in {wait:g} s", fix=fix)], False
    statuses = {finding.status for finding in findings}
    return findings, Verdict.OK in statuses or (Verdict.WARNING in statuses and _DEVICE.exists())


def _examine() -> Iterator[Finding]:
    none = skipped("gpu", "there is no NVIDIA driver here")
    try:
        import pynvml  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ImportError:
        detail = "nvidia-ml-py is missing, so issues will name no GPU"
        yield warning("gpu", detail, fix=install_command("gpu")) if _DEVICE.exists() else none
        return
    try:
        pynvml.nvmlInit()
        try:
            yield from _devices(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        fix = (
            "Make nvidia-smi work here. A container needs `utility` in NVIDIA_DRIVER_CAPABILITIES,"
            " and a driver that was upgraded needs a reboot."
        )
        yield failed("gpu", f"NVML fails: {error}", fix=fix) if _DEVICE.exists() else none


def _devices(nvml: Any) -> Iterator[Finding]:
    devices = gpus.visible(nvml).devices
    listed = [item.strip() for item in os.getenv("CUDA_VISIBLE_DEVICES", "").split(",")]
    for position, device in enumerate(devices):
        if device:
            yield _device(nvml, device)
        else:
            fix = (
                "Compare CUDA_VISIBLE_DEVICES with `nvidia-smi -L`, and look for Xids in dmesg."
                " Among unlike GPUs, set CUDA_DEVICE_ORDER=PCI_BUS_ID or list UUIDs."
            )
            yield warning("gpu", f"NVML cannot tell which GPU is cuda:{position}", fix=fix)
    ignored = listed[len(devices)] if len(listed) > len(devices) else ""
    if ignored and not ignored.startswith("-"):
        fix = "Compare CUDA_VISIBLE_DEVICES with `nvidia-smi -L`."
        yield failed("gpu", f"there is no GPU {ignored}, so CUDA ignores it and the rest", fix=fix)
    elif not devices:
        is_hidden = nvml.nvmlDeviceGetCount() and "CUDA_VISIBLE_DEVICES" in os.environ
        yield skipped(
            "gpu", "CUDA_VISIBLE_DEVICES hides every GPU" if is_hidden else "there is none"
        )


def _device(nvml: Any, device: gpus.Device) -> Finding:
    name, handle = f"{device.uuid} ({device.model})", gpus.card_of(nvml, device)
    with contextlib.suppress(nvml.NVMLError):  # Not every GPU has ECC.
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        if errors := nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC):
            fix = "Drain and reset it. If they come back, have it replaced."
            return warning("gpu", f"{name} has uncorrected ECC errors: {errors:,}", fix=fix)
    return ok("gpu", f"{name}, driver {nvml.nvmlSystemGetDriverVersion()}")


# Any other Triton than the one that torch pins breaks torch.compile.
_TORCHS_TRITON = (
    "Install a GPU build of torch 2.8 or later that suits the driver: it brings Triton."
)
_PROBE_SECONDS = 180
# In a process of its own, which a broken driver may crash or hang.
_PROBE = """
import sys, torch, tensortap
found = tensortap.stats(torch.tensor([-2.0, float("nan"), 3.0], device=sys.argv[1]))
if (found.min, found.max, found.nan) != (-2, 3, 1):
    sys.exit(f"wrong statistics: {found}")
"""


def check_triton(*, has_gpu: bool) -> Finding:
    if not has_gpu:
        return skipped("triton", "only GPU tensors need it")
    if find_spec("triton") is None:
        return failed("triton", "it is not installed", fix=_TORCHS_TRITON)
    # At first use, Triton builds a C extension of its own.
    if not any(map(shutil.which, [os.environ["CC"]] if os.getenv("CC") else ["gcc", "clang"])):
        return failed("triton", "it finds no C compiler", fix="Install gcc or clang, or set CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        fix = "Install Python's headers, such as Debian's python3-dev."
        return failed("triton", "it finds no Python.h", fix=fix)
    home = os.getenv("TRITON_HOME") or os.path.expanduser("~")
    cache = Path(os.getenv("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")).absolute()
    nearest = next(path for path in (cache, *cache.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        fix = "Set TRITON_CACHE_DIR to a folder that this user can write to."
        return failed("triton", f"it cannot write its cache, {cache}", fix=fix)
    if find_spec("torch") is None:
        return skipped("triton", "it is installed; to try a probe takes torch")
    return probe("cuda")


def probe(device: str) -> Finding:
    fix = _TORCHS_TRITON
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE, device],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return failed("triton", f"a probe did not end in {_PROBE_SECONDS} s", fix=fix)
    if result.returncode == 0:
        return ok("triton", f"a probe compiled and gave the right statistics on {device}")
    reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
    return failed("triton", f"a probe failed: {reason}", fix=fix)
