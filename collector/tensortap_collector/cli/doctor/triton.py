"""Whether the GPU probes can be built and run."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from tensortap_collector.cli.doctor.finding import Finding, failed, ok, skipped
from tensortap_collector.cli.extras import install_command

_PROBE_SECONDS = 180
# In a process of its own, which a broken driver may crash or hang.
_PROBE = """
import sys, torch, tensortap
found = tensortap.stats(torch.tensor([-2.0, float("nan"), 3.0], device=sys.argv[1]))
if (found.min, found.max, found.nan) != (-2, 3, 1):
    sys.exit(f"wrong statistics: {found}")
"""


def check(*, has_gpu: bool) -> Finding:
    if not has_gpu:
        return skipped("triton", "only GPU tensors need it")
    if find_spec("triton") is None:
        return failed("triton", "it is not installed", fix=install_command("gpu"))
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
    fix = "Install a CUDA build of torch that suits the driver, and the Triton that it requires."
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
