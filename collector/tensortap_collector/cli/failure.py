"""How a command fails: one line on stderr, and an exit status that a script can act on."""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NoReturn

import typer

from tensortap_collector.cli.environment import printable


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    NOT_FOUND = 4
    DENIED = 5


class Failure(typer.Exit):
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
