"""`tensortap run`. It runs in a worker's environment, so it needs nothing from an extra."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tensortap_collector.cli.program import Program, exit_like

SUMMARY = "Run a Python program with telemetry, without editing it."
_EXAMPLES = """\
Examples:
  tensortap run -- python server.py
  tensortap run --service llm --endpoint collector:4317 --watch -- uvicorn app:app
"""
_USAGE, _NOT_EXECUTABLE, _NOT_FOUND = 2, 126, 127
_FIRST_TRY, _SECOND_TRY = 5.0, 2.0  # seconds to deliver what the program left


def run(arguments: Sequence[str]) -> NoReturn:
    # The other commands start without the agent.
    from tensortap.integrations.launch.environment import deliver_what_is_left, prepare

    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not (command and command[0]):
        parser.error("give a command, as in: tensortap run -- python server.py")
    try:
        prepare(
            service=options.service,
            program=_program_name(command),
            endpoint=options.endpoint,
            watch=options.watch,
        )
    except ValueError as error:
        _fail(str(error), _USAGE)
    try:
        program = Program(command)
    except OSError as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        _fail(f"cannot run {command[0]!r}: {error.strerror}", status)
    status = program.wait()
    has_tried = status >= 0 or -status in (signal.SIGTERM, signal.SIGINT)
    deliver_what_is_left(program.pid, status, timeout=_SECOND_TRY if has_tried else _FIRST_TRY)
    exit_like(status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensortap run",
        usage="%(prog)s [OPTIONS] -- COMMAND [ARGUMENT]...",
        description=SUMMARY,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--service", metavar="NAME", help="Else OTEL_SERVICE_NAME, else the program's name."
    )
    parser.add_argument(
        "--endpoint",
        metavar="HOST:PORT",
        help="The collector's gRPC port, or unix:PATH."
        " Else OTEL_EXPORTER_OTLP_ENDPOINT, else 127.0.0.1:4317.",
    )
    parser.add_argument(
        "--watch",
        action="store_true",
        help="Watch each torch model that is put in eval mode, and each ONNX Runtime session.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _program_name(command: Sequence[str]) -> str:
    """The script or module that a Python is given, or else the command."""
    name = Path(command[0]).name
    words = iter(command[1:] if name.startswith("python") else ())
    for word in words:
        if word in ("-W", "-X"):
            next(words, None)
        elif word == "-" or word.startswith("-c"):
            break
        elif word.startswith("-m"):
            return word[2:] or next(words, name)
        elif not word.startswith("-"):
            return Path(word).stem or name
    return name.removesuffix(".py")


def _fail(message: str, status: int) -> NoReturn:
    print(f"tensortap: {message}", file=sys.stderr)
    sys.exit(status)
