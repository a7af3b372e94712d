"""The reference lists what the code has: no more, no less, and with the same defaults."""

import inspect
import os
import re
import tomllib

import pytest
import typer.main

import tensortap as tap
from tensortap._base import env
from tensortap._delivery.settings import read_settings
from tensortap_collector.analyze.grouping import Rule
from tensortap_collector.cli.app import app
from tensortap_collector.relay.settings import RelaySettings
from tensortap_collector.settings import Destination, Settings, load_settings
from tensortap_proto import attributes
from tests.docs.pages import ROOT, examples, names_in, rows

REFERENCE = ROOT / "docs/reference"
SETTINGS = REFERENCE / "settings.md"
AGENT = rows(SETTINGS, under="Agent")
SHARED = rows(SETTINGS, under="Collector and relay")
COMMANDS = typer.main.get_command(app).commands

# Each model with its tables, and the least that it must be given.
MODELS = {
    "collector": (Settings, SHARED + rows(SETTINGS, under="Collector"), {}),
    "relay": (RelaySettings, SHARED + rows(SETTINGS, under="Relay"), {"upstream": "unix:/up"}),
    "destination": (Destination, rows(SETTINGS, under="A destination"), {"endpoint": "grpc://a:1"}),
    "rule": (Rule, rows(SETTINGS, under="A grouping rule"), {"fingerprint": "a", "type": "b"}),
}
INTERNAL_VARIABLES = {"TENSORTAP_RUN_WARNED"}


def options_of(command):
    return {option for parameter in COMMANDS[command].params for option in parameter.opts}


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def agent_settings():
    return read_settings(**dict.fromkeys(keywords_of(read_settings)) | {"in_memory": False})


def test_the_arguments_of_init_are_listed():
    assert names_in(AGENT, "argument") == keywords_of(tap.init)


def test_the_options_of_watch_are_listed():
    listed = names_in(rows(REFERENCE / "tensors.md", under="Options"), "option")
    assert listed == keywords_of(tap.watch)


def test_the_agents_variables_are_listed(monkeypatch):
    # Some names are put together as they are read, and others are read only by an integration.
    read, first = set(), env.first
    monkeypatch.setattr(env, "first", lambda *names: read.update(names) or first(*names))
    agent_settings()
    for module in (ROOT / "agent").rglob("*.py"):
        read.update(re.findall(r'"((?:TENSORTAP|OTEL)_[A-Z_]+)"', module.read_text("utf-8")))
    general = {re.sub("(?<=OTLP_)(TRACES|LOGS)_", "", name) for name in read}
    ours = {name for name in general if name.startswith(("TENSORTAP_", "OTEL_"))}
    assert names_in(AGENT, "variable") == ours - INTERNAL_VARIABLES


def test_setting_an_agents_variable_to_its_listed_default_changes_nothing(monkeypatch):
    monkeypatch.delenv("TENSORTAP_STUCK_STEP_FLOOR")
    usual = agent_settings()
    for row in AGENT:
        for variable in row["variable"].code if row["default"].code else ():
            monkeypatch.setenv(variable, row["default"].text)
            assert agent_settings() == usual, variable
    assert os.environ["OTEL_BSP_SCHEDULE_DELAY"]


@pytest.mark.parametrize("name", MODELS)
def test_a_servers_settings_are_listed_with_their_defaults(name, monkeypatch):
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    model, table, required = MODELS[name]
    assert names_in(table, "setting") == set(model.model_fields)
    usual = model(**required)
    for row in table:
        default = row["default"]
        for setting in row["setting"].code:
            if default.code:
                given = tomllib.loads(f"{setting} = {default.text}")
                assert getattr(model(**required | given), setting) == getattr(usual, setting)
            elif default.text == "required":
                assert setting in required
            else:
                field = model.model_fields[setting]
                assert field.is_required() or not field.default, f"{setting} has a default"


@pytest.mark.parametrize("command", ["collector", "relay"])
def test_a_servers_flags_are_listed(command):
    assert names_in(MODELS[command][1], "flag") == options_of(command) - {"--config"}


def test_the_options_for_reaching_a_collector_exist():
    table = rows(SETTINGS, under="Commands that query a collector")
    listed = {option.split()[0] for option in names_in(table, "option")}
    assert listed == options_of("status") - {"--json"}


def test_the_commands_are_listed():
    table = rows(REFERENCE / "cli.md", under="Command line")
    assert {usage.split()[0] for usage in names_in(table, "command")} == set(COMMANDS)


@pytest.mark.parametrize("example", examples("toml"), ids=str)
def test_a_collector_accepts_every_example_of_its_file(example, tmp_path):
    (config := tmp_path / "collector.toml").write_text(example.source, encoding="utf-8")
    assert load_settings(config) != load_settings()


def test_the_attributes_and_the_agents_spans_are_listed():
    keys, spans = set(), set()
    for constant, value in vars(attributes).items():
        if constant.endswith("_SPAN"):
            spans.add(value)
        elif constant.isupper() and isinstance(value, dict):
            keys.update(value.values())
        elif constant.isupper() and isinstance(value, str) and "." in value:
            keys.add(value)
    table = rows(REFERENCE / "attributes.md")
    assert names_in(table, "attribute") == keys
    assert names_in(table, "span") == spans
