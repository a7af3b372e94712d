"""The agent's arguments and variables, and the servers' pydantic fields."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

import tensortap
from scripts.reference.markdown import code, sentence, table
from scripts.reference.source import ROOT, parse
from tensortap_collector.analyze.grouping import Rule
from tensortap_collector.cli.variables import AGENT, Variable
from tensortap_collector.relay.settings import RelaySettings
from tensortap_collector.settings import Destination, ListenerSettings, Settings


def page() -> Iterator[str]:
    yield "# Settings"
    yield (
        "An empty variable counts as not set. A bad setting stops the start with a message that"
        " names it, but a bad `OTEL_*` variable only gives a warning."
    )
    yield "## Agent"
    yield (
        "Arguments of `tap.init` beat variables. **Times are seconds in arguments, and milliseconds"
        " in variables** and in the defaults below. Each `OTEL_EXPORTER_OTLP_` variable also has"
        " forms for one signal, such as `OTEL_EXPORTER_OTLP_TRACES_ENDPOINT`."
    )
    yield table(["argument", "variable", "default", "meaning"], _arguments())
    others = (each for each in AGENT if not each.argument)
    yield table(["variable", "default", "meaning"], ((*_cells(v), v.meaning) for v in others))
    yield "## Collector and relay"
    yield (
        "[Flags](cli.md) beat variables, which beat the TOML file given with `--config`. A setting"
        " such as `data_dir` has the variable `TENSORTAP_DATA_DIR`, where commas separate a list."
        " A token, `redis` and `webhook` can be read from a file, as with `redis_file` or"
        " `TENSORTAP_READ_TOKEN_FILE`."
    )
    yield _fields(ListenerSettings)
    for heading, model in (
        ("## Collector", Settings),
        ("### An `[[export]]` table", Destination),
        ("### A `[[grouping]]` table", Rule),
        ("## Relay", RelaySettings),
    ):
        yield heading
        yield _fields(model)
    yield "## Helm and Compose"
    chart = "deploy/helm/tensortap/values.yaml"
    values = yaml.safe_load((ROOT / chart).read_text(encoding="utf-8"))
    yield f"[The chart](../../{chart}) explains its values: {code(*_paths(values))}."
    compose = "deploy/compose/compose.yaml"
    read = re.findall(r"\$\{(DEMO_\w+)", (ROOT / compose).read_text(encoding="utf-8"))
    yield f"[The Compose file](../../{compose}) explains {code(*dict.fromkeys(read))}."


def _paths(values: dict[str, Any]) -> Iterator[str]:
    """Two levels deep, and without the insides of Kubernetes' own objects."""
    for name, value in values.items():
        is_ours = (
            isinstance(value, dict) and value and name not in ("resources", "podSecurityContext")
        )
        yield from (f"{name}.{inner}" for inner in value) if is_ours else [name]


def _arguments() -> Iterator[tuple[str, ...]]:
    variables = {each.argument: each for each in AGENT}
    for entry in parse(tensortap.init.__doc__).entries:
        variable = variables.get(entry.names[0], Variable(""))
        meaning = f"{sentence(entry.text)} {variable.meaning}".strip()
        yield code(*entry.names), *_cells(variable), meaning


def _cells(variable: Variable) -> tuple[str, str]:
    return code(*variable.names.split()), code(variable.default)


def _fields(model: type[BaseModel]) -> str:
    is_server = model is not ListenerSettings and issubclass(model, ListenerSettings)
    rows = (
        (code(name), code(default_of(field)), _meaning(name, field))
        for name, field in model.model_fields.items()
        if not (is_server and name in ListenerSettings.model_fields)
    )
    return table(["setting", "default", "meaning"], rows)


def _meaning(name: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"the setting {name} needs a description")
    inner = [get_args(each) for each in get_args(field.annotation) if get_origin(each) is Literal]
    return field.description + "".join(f" Any of {code(*choices)}." for choices in inner)


def default_of(field: FieldInfo) -> str:
    """As the file takes it, or nothing if there is none to write."""
    value: Any = field.default
    if field.is_required() or field.default_factory or value in (None, (), {}, ""):
        return ""
    if isinstance(value, ByteSize):
        value = value.human_readable(decimal=value % 2**20 != 0).replace(".0", "")
    return json.dumps(sorted(value) if isinstance(value, frozenset) else value)
