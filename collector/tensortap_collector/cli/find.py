"""`tensortap find`."""

import shlex
from typing import Annotated

import typer

from tensortap_collector import formats
from tensortap_collector.cli import options
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.output import Column, Terminal, text

EXAMPLES = """\
tensortap find gpu-17
tensortap find 'traceparent: 00-5b8efff798038103d269b633813fc60c-eee19b7ec3c1b174-01'
"""

_COMMANDS = {
    "request": "request",
    "trace": "trace",
    "issue": "issues",
    "worker": "workers",
    "replica": "replicas",
}


def find(
    pasted: Annotated[list[str], typer.Argument(metavar="ID", help="As it was copied.")],
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Say which request, trace, issue, worker, replica, host, pod or GPU an id stands for."""
    answer, terminal = Api(url).get("find", id=" ".join(pasted)), Terminal()
    if as_json:
        terminal.json(answer)
        return
    columns = [*map(Column, ("KIND", "ID", "SERVICE")), Column("ABOUT", prose=True)]
    matches = answer["matches"]
    rows = [(one["kind"], text(one["id"], "cyan"), one["service"], one["about"]) for one in matches]
    terminal.table(columns, rows)
    if answer["more"]:
        typer.echo("There are more matches: give more of the id.", err=True)
    terminal.line()
    for command in dict.fromkeys(map(_command, matches)):
        terminal.write(text(command, "dim"))


def _command(match: Document) -> str:
    """What shows the match in full."""
    kind, name = match["kind"], match["id"]
    if kind == "trace" and match["about"] == formats.ONLY_LOGS:
        return f"tensortap logs --trace {name}"
    if kind in _COMMANDS:
        return f"tensortap {_COMMANDS[kind]} {formats.shell_argument(name)}"
    return f"tensortap replicas --search {shlex.quote(name)}"  # as the console does
