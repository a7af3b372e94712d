"""How a command fails: one line on stderr, and an exit status that a script can act on."""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NoReturn

import typer

from tensortap_collector.formats import printable


class Exit(IntEnum):
    """A command exits with 0 on success, also for an empty list. Ctrl-C gives 130, and a closed
    pipe 141. `run` exits as its program does, or with 126 or 127 if that cannot be run or found.
    """

    FAILED = 1  # a server could not start, a file or a check failed, or an extra is missing
    USAGE = 2  # a bad option, setting or filter
    UNREACHABLE = 3  # the collector, or its Redis, cannot be reached
    NOT_FOUND = 4  # nothing has that id
    DENIED = 5  # the collector refused the token or the host name


class Failure(typer.Exit):
    """Ends a command with a message and an exit status."""

    def __init__(self, message: str, status: Exit) -> None:
        super().__init__(status)
        self.message = message


def fail(message: str, status: Exit = Exit.FAILED) -> NoReturn:
    raise Failure(message, status)


def note(message: str) -> None:
    typer.echo(f"tensortap: {printable(message, lines=True)}", err=True)


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Print the message of a `Failure` that ends the command."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except Failure as failure:
            note(failure.message)
            raise

    return run
