"""The reference is up to date, and the lists that it is made from match what the code does."""

import inspect
import os
import re

import pytest

import tensortap as tap
from scripts.reference import pages
from scripts.reference.source import parse
from tensortap import integrations
from tensortap._base import env
from tensortap._delivery.settings import read_settings
from tensortap_collector.cli import variables
from tensortap_collector.settings import load_settings
from tests.docs.pages import ROOT, examples

AGENT_SOURCE = "\n".join(each.read_text("utf-8") for each in (ROOT / "agent").rglob("*.py"))


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def described_by(function):
    return {name: each.text for each in parse(function.__doc__).entries for name in each.names}


def agent_settings():
    return read_settings(**dict.fromkeys(keywords_of(read_settings)) | {"in_memory": False})


@pytest.mark.parametrize("name", pages.PAGES)
def test_the_page_is_up_to_date(name):
    written = (pages.FOLDER / f"{name}.md").read_text("utf-8")
    assert written.splitlines() == pages.render(name).splitlines(), "run `make docs`"


def test_no_page_of_the_reference_is_written_by_hand():
    assert {each.stem for each in pages.FOLDER.iterdir()} == set(pages.PAGES)


@pytest.mark.parametrize("name", ["init", "watch"])
def test_every_option_is_described(name):
    assert set(described_by(getattr(tap, name))) == keywords_of(getattr(tap, name))


def test_every_integration_is_named():
    named = re.findall(r"`(\w+)`", described_by(tap.init)["disabled_integrations"])
    assert set(named) == set(integrations.NAMES)


def test_every_counter_is_described_and_exists():
    described = set(described_by(tap.counters))
    assert set(re.findall(r'(?<![.\w])count\("([\w.]+)"', AGENT_SOURCE)) <= described
    # Some are put together from a lane and a cause.
    assert [name for name in described if f'{name.split(".")[-1]}"' not in AGENT_SOURCE] == []


def test_the_agents_variables_are_listed(monkeypatch):
    # Some names are put together as they are read, and others are read only by an integration.
    read, first = set(re.findall(r'"((?:TENSORTAP|OTEL)_[A-Z_]+)"', AGENT_SOURCE)), env.first
    monkeypatch.setattr(env, "first", lambda *names: read.update(names) or first(*names))
    agent_settings()
    general = {re.sub("(?<=OTLP_)(TRACES|LOGS)_", "", name) for name in read}
    ours = {name for name in general if name.startswith(("TENSORTAP_", "OTEL_"))}
    assert ours == variables.AGENT_NAMES
    assert {each.argument for each in variables.AGENT} - {""} <= keywords_of(tap.init)


def test_setting_an_agents_variable_to_its_listed_default_changes_nothing(monkeypatch):
    monkeypatch.delenv("TENSORTAP_STUCK_STEP_FLOOR")
    usual = agent_settings()
    for each in variables.AGENT:
        for name in each.names.split() if each.default else ():
            monkeypatch.setenv(name, each.default)
            assert agent_settings() == usual, name
    assert os.environ["OTEL_BSP_SCHEDULE_DELAY"]


@pytest.mark.parametrize("example", examples("toml"), ids=str)
def test_a_collector_accepts_every_example_of_its_file(example, tmp_path):
    (config := tmp_path / "collector.toml").write_text(example.source, encoding="utf-8")
    assert load_settings(config) != load_settings()
