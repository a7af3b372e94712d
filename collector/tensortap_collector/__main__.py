"""The `tensortap` command. It has to start in an install that has only the agent's packages."""

import sys

from tensortap_collector.cli.extras import explain_missing, missing_packages


def main() -> None:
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
