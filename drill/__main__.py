"""Plant incidents in real replicas, one at a time, and score what tensortap says of each.

The exit status is 1 if under 95% are found with the right culprit, or if any issue is false.
"""

import argparse
import io
import os
import signal
import sys
import time
from pathlib import Path

from drill.fleet import CHANGED_SETTINGS
from drill.kinds import KINDS, Service
from drill.report import Report
from drill.run import play
from drill.schedule import schedule
from tests.engines.server import BIN


def main() -> None:
    parser = argparse.ArgumentParser(prog="make drill ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="chooses order, victims and sizes")
    parser.add_argument("--only", metavar="KIND,...", help="start only what these kinds need")
    parser.add_argument("--list", action="store_true", help="list the kinds of incident")
    parser.add_argument("--out", type=Path, help="a new folder for the report, logs and issues")
    options = parser.parse_args()
    if options.list:
        for kind in KINDS.values():
            print(f"{kind.name:19}{kind.family:16}{kind.service:9}{kind.description}")
        return
    names = set(options.only.split(",") if options.only else KINDS)
    if unknown := names - KINDS.keys():
        parser.error(f"--list shows no kind {', '.join(map(repr, sorted(unknown)))}")
    kinds = [KINDS[name] for name in names]
    if any(one.service is not Service.WRITER for one in kinds) and not (BIN / "vllm").exists():
        parser.error("ENGINE_ENVIRONMENT must name an environment with vLLM, as make drill does")
    directory = (options.out or Path("build/drill", time.strftime("%Y%m%d-%H%M%S"))).absolute()
    if directory.exists():
        parser.error(f"{directory} exists already")
    directory.mkdir(parents=True)

    os.environ.pop("TENSORTAP_STUCK_STEP_FLOOR", None)  # The tests' servers would inherit it.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    report = Report(directory, options.seed, len(kinds), CHANGED_SETTINGS)
    try:
        play(schedule(kinds, options.seed), options.seed, directory, report)
    except KeyboardInterrupt:
        print("Interrupted.")
    finally:
        print(f"\n{report.markdown()}\nThe report, the logs and the issues are in {directory}")
    sys.exit(not report.passed)


def _interrupt(*_: object) -> None:
    """Only once, so that a second Ctrl-C cannot leave replicas behind."""
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
