"""The `tensortap` command. It has to start in an install that has only the agent's packages."""

import errno
import io
import os
import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from tensortap_collector.cli.run import run

        run(sys.argv[2:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a terminal that is not UTF-8
    for name, value in os.environ.items():
        if name.startswith("TENSORTAP_"):  # A file of variables saved on Windows leaves a CR.
            os.environ[name] = value.strip()
    try:
        _dispatch()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        # Python flushes stdout once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            sys.exit(128 + signal.SIGPIPE)
        sys.exit(f"tensortap: cannot write: {error.strerror}")


def _dispatch() -> None:
    if sys.argv[1:2] == ["doctor"]:
        from tensortap_collector.cli.doctor.command import doctor

        doctor(sys.argv[2:])
    try:
        from tensortap_collector.cli.app import app

        app(prog_name="tensortap")
    except ModuleNotFoundError:
        # Around the call too: commands import what they need when they run.
        from tensortap_collector.cli.environment import explain_missing, missing_packages

        if not missing_packages("collector"):
            raise
        sys.exit(explain_missing("demo" if sys.argv[1:2] == ["demo"] else "collector"))


if __name__ == "__main__":
    main()
