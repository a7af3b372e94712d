"""Run the main benchmarks, or the named ones, into one table: `python -m benchmarks [NAME ...]`.

Each runs in a process of its own, so that none inherits another's threads or memory. One that fails
does not stop the others, and makes the exit status 1. A missed target only shows in the table.

The others print tables of their own, as `python -m benchmarks.NAME`: canary, divergence, grouping,
outputs, slow and step_times measure accuracy, and last_steps and stalls time one part of a step.
"""

import argparse
import dataclasses
import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import Result, print_table

AGENT = (
    *("spans", "logs", "storm", "startup", "engine_step"),
    *("cpu_watch", "cpu_kernel", "cpu_checksums"),
)
COLLECTOR = ("ingest", "overload", "queries", "pages", "requests", "latency", "fleet")
GPU = ("gpu_kernel", "gpu_watch")


def _has_gpu() -> bool:
    # In a child, because torch would hold its memory here through every benchmark.
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def _save(name: str, path: Path) -> None:
    """Write each result as it comes, so that a later failure keeps the earlier ones."""
    with path.open("w", encoding="utf-8") as file:
        for result in importlib.import_module(f"benchmarks.{name}").run():
            print(json.dumps(dataclasses.asdict(result)), file=file, flush=True)


def _measure(name: str) -> tuple[list[Result], bool]:
    """Return a benchmark's results, and whether it finished."""
    print(f"{name} ...", file=sys.stderr)
    began = time.monotonic()
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as file:
        command = [sys.executable, "-m", "benchmarks", "--save", file.name, name]
        finished = subprocess.run(command, stdout=sys.stderr, check=False).returncode == 0
        results = [Result(**json.loads(line)) for line in file]
    outcome = "took" if finished else "FAILED after"
    print(f"{name} {outcome} {time.monotonic() - began:.0f} s", file=sys.stderr)
    return results, finished


def main() -> int:
    known = AGENT + COLLECTOR + GPU
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--save", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(known)}")
    if arguments.save:
        _save(arguments.names[0], arguments.save)
        return 0

    names = arguments.names or (known if _has_gpu() else AGENT + COLLECTOR)
    runs = {name: _measure(name) for name in names}
    print_table(result for results, _ in runs.values() for result in results)
    if not arguments.names and names != known:
        print(f"\nNot run, for want of a GPU: {', '.join(GPU)}")
    if failed := [name for name, (_, finished) in runs.items() if not finished]:
        print(f"\nFAILED: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
