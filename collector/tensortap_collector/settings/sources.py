"""Merges the file, the variables and the flags, and says which of them holds a mistake."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from tensortap_collector.analyze.grouping import Rule
from tensortap_collector.secret_file import read_secret
from tensortap_collector.settings.collector import Destination, Settings
from tensortap_collector.settings.listener import ListenerSettings

_SECRET = re.compile(r"(.*_)?(token|password)|redis|webhook")

_LISTS = {
    "allowed_hosts": "a list of host names",
    "roles": 'a list, such as ["ingest", "query"]',
    "export": "a list of endpoints, or [[export]] tables",
    "grouping": "[[grouping]] tables in the config file",
    "webhook": "a URL, or a list of URLs",
}


class StartupError(Exception):
    """The collector cannot start. The message says why, is fit to print, and holds no secret."""


S = TypeVar("S", bound=ListenerSettings)


def load_settings(config: Path | None = None, **flags: object) -> Settings:
    return load(Settings, config, **flags)


def load(model: type[S], config: Path | None = None, **flags: object) -> S:
    """Merge the TOML file, the environment and `flags`, in which None means not given.

    A secret setting may be given as NAME_file instead. Raise `StartupError`, naming the setting
    and where it came from, if one is unknown or bad.
    """
    secrets = [name for name in model.model_fields if _SECRET.fullmatch(name)]
    files = {
        f"{name}_file": os.getenv(f"TENSORTAP_{name.upper()}_FILE") or None for name in secrets
    }
    # Each source, weakest first, with the way that its user spells a setting's name.
    sources = [
        (_read_toml(config) if config else {}, lambda key: f"{config}: {key}"),
        (EnvSettingsSource(model)() | files, lambda key: f"TENSORTAP_{key.upper()}"),
        (flags, lambda key: f"--{key.replace('_', '-')}"),
    ]
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for source, spell in sources:
        given = {key: value for key, value in source.items() if value is not None}
        origins |= {key: spell(key) for key in given}  # type: ignore[no-untyped-call]
        for name in secrets:
            if (path := given.pop(f"{name}_file", None)) is None:
                continue
            if name in given:
                raise StartupError(f"{origins[name]} and {origins[f'{name}_file']}: give only one")
            origins[name] = origins[f"{name}_file"]
            try:
                given[name] = read_secret(Path(str(path)))
            except ValueError as error:
                raise StartupError(f"{origins[name]}: {error}") from None
        if "redis" in given and "data_dir" in given:
            raise StartupError(f"{origins['redis']} and {origins['data_dir']}: give only one")
        if "data_dir" in given:
            values.pop("redis", None)
        values |= given
    # Not left to pydantic-settings, which takes some underscored keywords as its own options.
    for key in values.keys() - model.model_fields.keys():
        raise StartupError(f"{origins[key]}: {_unknown(key, [*model.model_fields, *files])}")
    try:
        return model(**values)
    except ValidationError as error:
        raise StartupError(_explain(error.errors()[0], origins)) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        problem = f"{path}: not valid TOML: {error}"
        if pasted := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", text):
            name = unicodedata.name(pasted[0]).lower()
            problem += f"; it holds a {name}, which TOML allows only in strings and comments"
        raise StartupError(problem) from None


def _explain(problem: ErrorDetails, origins: dict[str, str]) -> str:
    if not problem["loc"]:  # about several settings, which it names
        return problem["msg"].removeprefix("Value error, ")
    key, *inner = problem["loc"]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in inner)
    if problem["type"] == "extra_forbidden":
        reason = _unknown(str(inner[-1]), (Rule if key == "grouping" else Destination).model_fields)
    elif problem["type"] == "tuple_type":
        reason = f"expected {_LISTS.get(str(key), 'a list')}"
    elif problem["type"] == "frozen_set_type":
        reason = 'expected a list, such as ["traces", "logs"]'
    else:
        reason = problem["msg"].removeprefix("Value error, ")
    return f"{origins.get(str(key), key)}{path}: {reason}"


def _unknown(key: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(key, known, n=1)
    return f"unknown setting; did you mean {near[0]}?" if near else "unknown setting"
