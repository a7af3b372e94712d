"""How a command fails: one line on stderr, and an exit status that a script can act on."""

from enum import IntEnum
from typing import NoReturn

import typer

from tensortap_collector.cli.terminal import printable


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    NOT_FOUND = 4
    DENIED = 5


def fail(message: str, status: Exit = Exit.FAILED) -> NoReturn:
    typer.echo(f"tensortap: {printable(message, lines=True)}", err=True)
    raise typer.Exit(status)
