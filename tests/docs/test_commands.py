"""The commands that the manual shows exist, with their options."""

import re
import shlex

import pytest
import typer.main
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tests.docs.pages import PAGES, ROOT, examples

SHELL = examples("sh")
COMMANDS = typer.main.get_command(app).commands


def shown_commands():
    """Each as its words, up to those of a program that it runs. A synopsis loses its brackets."""
    for example in SHELL:
        for line in re.findall(r"^(?:srun )?tensortap (.*(?:\n +\[.*)*)", example.source, re.M):
            words = shlex.split(re.sub(r"[][|]", " ", line.partition(" -- ")[0]), comments=True)
            yield pytest.param(words, id=f"{example}:{words[0]}")


@pytest.mark.parametrize("words", list(shown_commands()))
def test_a_shown_command_has_the_options_that_it_is_given(words):
    below = getattr(COMMANDS[words[0]], "commands", {})
    name = words[:2] if "".join(words[1:2]) in below else words[:1]
    usage = CliRunner().invoke(app, [*name, "--help"]).stdout.partition("Examples:")[0]
    options = set(re.findall(r"(?<![\w-])-[\w-]+", usage))
    assert {"--help"} | {word for word in words if word.startswith("-")} <= options


def test_every_make_target_that_a_page_names_exists():
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text("utf-8"), re.M))
    named = {
        name for page in PAGES for name in re.findall(r"`make ([a-z-]+)", page.read_text("utf-8"))
    }
    named |= {name for each in SHELL for name in re.findall(r"^make ([a-z-]+)", each.source, re.M)}
    assert {"demo", "test"} <= named <= targets
