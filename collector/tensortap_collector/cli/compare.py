"""The `compare` command."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Annotated

import typer

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.output import Cell, Column, Terminal, text

EXAMPLES = """\
tensortap compare ranker v1 v2
tensortap compare Qwen/Qwen3-8B 9c925d6 b968826 --service llm
"""

_STYLES = {"worse": "red", "better": "green", "different": "yellow", "unknown": "dim"}
_SHOWN = 10  # of a row's differences
_FORMS = "A model's version, a service.version, VERSION@SERVICE_VERSION, or the start of one."


def compare(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The model's name.")],
    a: Annotated[str, typer.Argument(metavar="A", help=f"The old version. {_FORMS}")],
    b: Annotated[str, typer.Argument(metavar="B", help="The new version.")],
    service: options.Service = None,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Put two versions of a model side by side."""
    answer = Api(url).get("compare", model=model, a=a, b=b, service=service)
    terminal = Terminal()
    if as_json:
        terminal.json(answer)
        return
    terminal.write(text(answer["model"], "bold"), f" in {answer['service']}")
    names = [formats.short_version(answer[side]["name"]) for side in "ab"]
    terminal.fields(zip(names, (_state(answer[side]) for side in "ab"), strict=True))
    terminal.line()
    columns = [Column(""), *map(Column, names), Column("VERDICT")]
    terminal.table(columns, (line for row in answer["rows"] for line in _lines(row)))
    terminal.heading("Why")
    terminal.fields((row["name"], row["reason"]) for row in answer["rows"])
    for row in answer["rows"]:
        if differences := row["differences"]:
            terminal.heading(f"Changed {row['name']}")
            for one in differences[:_SHOWN]:
                values = (" or ".join(one[side]) for side in "ab" if side in one)
                terminal.write(": ".join(filter(None, (one["name"], " -> ".join(values)))))
            if differences[_SHOWN:]:
                terminal.write(text("and more, which --json lists", "dim"))
    terminal.line()
    terminal.write(text(answer["sentence"], "bold"))


def _state(side: Document) -> str:
    if live := side["live_replicas"]:
        return f"{formats.counted(live, 'live replica')}, began {output.age(side['first_seen'])}"
    return f"ended {output.age(side['last_seen'])}, {formats.counted(side['replicas'], 'replica')}"


def _lines(row: Document) -> Iterator[list[Cell]]:
    """A line for each of its figures, so that the table fits a narrow terminal."""
    verdict = text(row["verdict"], _STYLES.get(row["verdict"], ""))
    a, b = ((row[side]["text"] or output.UNKNOWN).split(", ") for side in "ab")
    return map(list, zip_longest([row["name"]], a, b, [verdict], fillvalue=""))
