"""Makes an environment in which the official SGLang serves on an x86-64 CPU, for the tests.

Usage: install_sglang.py DIRECTORY [VERSION]

Only the default version, the newest in RELEASES, has its dependencies pinned.
"""

import sys
import tempfile
from pathlib import Path

from engine_environment import ROOT, Environment

CONSTRAINTS = ROOT / "tests" / "engines" / "sglang-constraints.txt"
# The SHA-256 of each official wheel that the tests have run on. It is installed unedited.
RELEASES = {
    "1.0.1": "c466be135c27d0366d0f9ccc00ba4a6e6cd01b0edfe7e43a1e1955cf5c1da0f0",
    "0.5.23": "00b3cd5b265ac76c64185fbb6b95424f324ddd9f428d0306b77bc9db9d859937",
}
NEWEST = next(iter(RELEASES))
# What only GPUs, audio, video or the chat formats of other models need.
UNUSED = (
    "cuda-|flash|humming|nvidia-(cutlass|mathdx)|nvshmem|quack|sgl-|sglang-kernel|tilelang"
    "|torch_memory|torchaudio|torchcodec|py-spy|tml-renderers|deepseek-recipe"
)


def install(downloads: Path, directory: Path, version: str = NEWEST) -> None:
    environment = Environment(directory, downloads)
    # That hash is of the wheel for Python 3.11, and each Python has its own.
    sha256 = RELEASES.get(version) if sys.version_info[:2] == (3, 11) else None
    wheel = environment.download(f"sglang=={version}", sha256)
    environment.install(
        wheel, without=UNUSED, constraints=CONSTRAINTS if version == NEWEST else None
    )
    environment.compile()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        install(Path(scratch), Path(sys.argv[1]).absolute(), *sys.argv[2:])
