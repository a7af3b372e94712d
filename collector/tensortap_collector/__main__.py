"""The `tensortap` command. It has to start in an install that has only the agent's packages."""

import io
import sys

from tensortap_collector.cli.extras import explain_missing, missing_packages


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from tensortap_collector.cli.run import run

        run(sys.argv[2:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a terminal that is not UTF-8
    try:
        from tensortap_collector.cli.app import app

        app(prog_name="tensortap")
    except ModuleNotFoundError:
        # Around the call too: commands import what they need when they run.
        if not missing_packages("collector"):
            raise
        sys.exit(explain_missing("demo" if sys.argv[1:2] == ["demo"] else "collector"))


if __name__ == "__main__":
    main()
