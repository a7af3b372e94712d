"""The commands, from the same definitions as their `--help`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import EnumType
from typing import Any

import typer.main

from scripts.reference.markdown import code, sentence, table
from scripts.reference.source import members, parse
from tensortap_collector.cli import run
from tensortap_collector.cli.app import app
from tensortap_collector.cli.doctor import command as doctor
from tensortap_collector.cli.failure import Exit

_PARSERS = {"run": run.make_parser, "doctor": doctor.make_parser}


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]  # none for an argument
    metavar: str
    help: str

    @property
    def row(self) -> tuple[str, str]:
        return code(f"{', '.join(self.flags)} {self.metavar}".strip()), self.help


def page() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    options = {name: list(_options(name, command)) for name, command in group.commands.items()}
    uses = Counter(option for each in options.values() for option in each)
    shared = [option for option, count in uses.items() if count > 1 and option.flags]
    # Those for reaching a collector go together, and are named once.
    reaching = [each for each in options["status"] if each.flags != ("--json",)]
    yield "# Command line"
    yield (
        "`run` and `doctor` need no extra, `demo` needs the `demo` extra, and the others need"
        " `collector`. Each command's `--help` has examples, and `tensortap --version` shows the"
        " version."
    )
    yield "## Shared options"
    yield "Every command that asks a collector takes these:"
    yield table(["option", "meaning"], (each.row for each in reaching))
    yield "Several commands take these:"
    yield table(["option", "meaning"], (each.row for each in shared if each not in reaching))
    for name, command in group.commands.items():
        common = [
            each.flags[0] for each in options[name] if each in shared and each not in reaching
        ]
        yield f"## {name}"
        yield " ".join(parse(command.help).paragraphs) + (
            f" Takes {code(*common)}." if common else ""
        )
        yield table(["option", "meaning"], (e.row for e in options[name] if e not in shared))
    yield "## Checks of doctor"
    yield table(["check", "finds"], ((code(k), sentence(v)) for k, v in doctor.CHECKS.items()))
    yield "## Exit status"
    yield from parse(Exit.__doc__).paragraphs
    yield table(["status", "meaning"], ((value, sentence(text)) for value, text in members(Exit)))


def _options(name: str, command: Any) -> Iterator[Option]:
    if name in _PARSERS:
        for action in _PARSERS[name]()._actions:
            if action.dest != "help" and action.help != argparse.SUPPRESS:
                metavar = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
                yield Option(tuple(action.option_strings), metavar, action.help or "")
        return
    for each in command.params:
        is_option = each.param_type_name == "option"
        kind = each.type_descriptor.annotation
        choices = "|".join(map(str, kind)) if isinstance(kind, EnumType) else ""
        text = " ".join((each.help or "").split())
        # The default of --limit differs by command, and would keep it from being shared.
        if each.default and each.name != "limit":
            text += f" [default: {each.default}]"
        if each.envvar:
            text += f" Also {code(each.envvar)}."
        yield Option(tuple(each.opts) if is_option else (), each.metavar or choices, text)
