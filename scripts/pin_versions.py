"""Write the file of constraints that is named, with the versions that this environment holds."""

import re
import sys
from importlib.metadata import distributions
from pathlib import Path

HEADER = """\
# The versions that development and CI use; `make constraints` rewrites this file.
# Triton and the CUDA libraries are left out: each build of torch requires its own.
"""
UNPINNED = re.compile(r"tensortap|pip|setuptools|wheel|triton|(nvidia|cuda)-.*")


def main() -> None:
    # A local version, as in 2.13.0+cpu, exists on one index and one platform only.
    versions = {
        re.sub(r"[-_.]+", "-", package.name).lower(): package.version.partition("+")[0]
        for package in distributions()
    }
    pins = [
        f"{name}=={versions[name]}\n" for name in sorted(versions) if not UNPINNED.fullmatch(name)
    ]
    Path(sys.argv[1]).write_text(HEADER + "".join(pins))


if __name__ == "__main__":
    main()
