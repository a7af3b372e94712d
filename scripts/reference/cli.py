"""The commands, from the same definitions as their `--help`."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import EnumType
from typing import Any

import typer.main

from scripts.reference.markdown import code, sentence, table
from scripts.reference.source import ROOT, members, parse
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
    # Those for reaching a collector go together, and are named once.
    reaching = options["status"]
    shared = [each for each, count in uses.items() if count > 2 and each.flags]
    shared = [each for each in shared if each not in reaching]
    yield "# Command line"
    yield (
        "`run` and `doctor` need no extra, `demo` needs the `demo` extra, and the others need"
        " `collector`. Each command's `--help` has examples."
    )
    yield "## Shared options"
    yield "Every command that asks a collector takes these:"
    yield table(["option", "meaning"], (each.row for each in reaching))
    yield "Several take these:"
    yield table(["option", "meaning"], (each.row for each in shared))
    for name, command in group.commands.items():
        arguments = [each.metavar for each in options[name] if not each.flags]
        own = [each for each in options[name] if each.flags and each not in reaching]
        # A server's flags are its settings, which have their own page.
        is_server = name in ("collector", "relay")
        named = [each.flags[0] for each in own if is_server or each in shared]
        yield f"## {' '.join([name, *arguments])}"
        text = parse(command.help).paragraphs[0] + (f" Takes {code(*named)}." if named else "")
        yield text + (" See [the settings](settings.md)." if is_server else "")
        yield table(["option", "meaning"], (e.row for e in own if e.flags[0] not in named))
        if name == "doctor":
            yield f"Its `--help` explains the checks: {code(*doctor.CHECKS)}."
    yield "## Exit status"
    yield from parse(Exit.__doc__).paragraphs
    yield table(["status", "meaning"], ((value, sentence(text)) for value, text in members(Exit)))
    yield "## Make targets"
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    targets = re.findall(r"^([a-z-]+):.*## ", makefile, re.MULTILINE)
    targets.remove("help")
    yield f"`make help` explains {code(*targets)}."


def _options(name: str, command: Any) -> Iterator[Option]:
    if name in _PARSERS:
        for action in _PARSERS[name]()._actions:
            if action.dest != "help":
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
        text = re.sub(r"\[default: (.*?)\]", r"Default `\1`.", text)
        yield Option(tuple(each.opts) if is_option else (), each.metavar or choices, text)
