"""Fuzz one parser with atheris: `python -m fuzz.run TARGET [libFuzzer's options]`.

It needs `pip install atheris`. A run takes 30 s unless `-max_total_time` says otherwise. It stops
at an unexpected exception, an input that takes 10 s, or 1 GB of memory, and prints where it saved
the input. Once that is fixed, add the input to tests/collector/test_fuzz_targets.py.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensortap", "tensortap_collector"]):
    from fuzz.targets import TARGETS


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    target = TARGETS[sys.argv[1]]
    folder = Path(tempfile.mkdtemp(prefix=f"tensortap-fuzz-{sys.argv[1]}-"))
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    # Later options win. A slow input is a finding too: it would stall a collector.
    bounds = ["-max_total_time=30", "-max_len=16384", "-timeout=10", "-rss_limit_mb=1024"]
    options = [*bounds, f"-artifact_prefix={folder}/", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], *options, str(corpus)], target.parse)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
