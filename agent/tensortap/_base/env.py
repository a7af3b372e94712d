"""Reads environment variables by OpenTelemetry's rules. Every error names its variable.

A bad value of our own is an error. An OTEL_* variable is often set for a whole cluster, and for
other SDKs, so one that we cannot use gives a warning and counts as unset.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from tensortap._base.guard import warn_once

Value = TypeVar("Value")

_collected: ContextVar[list[str] | None] = ContextVar("tensortap.env.warnings", default=None)


class Setting(NamedTuple):
    """A variable or an argument of `init`, with its name."""

    name: str
    value: str

    def invalid(self, expected: str) -> ValueError:
        return ValueError(f"{self.name} must be {expected}, not {self.value!r}")


def warn(sentence: str) -> None:
    """Say that a variable is not used as it stands."""
    if (collected := _collected.get()) is None:
        warn_once(sentence, f"tensortap: {sentence}")
    elif sentence not in collected:
        collected.append(sentence)


@contextlib.contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Within it, `warn` adds to this list and prints nothing."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def first(*names: str) -> Setting | None:
    """Return the first of these variables that is set. Empty means unset."""
    for name in names:
        if value := os.environ.get(name, "").strip():
            return Setting(name, value)
    return None


def read(*names: str, parse: Callable[[Setting], Value], default: Value) -> Value:
    """Parse the first of these variables that is set. `parse` raises ValueError for a bad one."""
    for setting in filter(None, map(first, names)):
        try:
            return parse(setting)
        except ValueError as error:
            if not setting.name.startswith("OTEL_"):
                raise
            warn(f"{error}; it is ignored")
    return default


def integer(*names: str, default: int, minimum: int = 0) -> int:
    def parse(setting: Setting) -> int:
        if not (setting.value.isdecimal() and minimum <= float(setting.value) < 2**31):
            raise setting.invalid(f"a whole number from {minimum} to {2**31 - 1}")
        return int(setting.value)

    return read(*names, parse=parse, default=default)


def number(setting: Setting, *, most: int) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(setting.value)) <= most:
            return value
    raise setting.invalid(f"a number from 0 to {most}")


def choice(*names: str, among: Collection[str], default: str) -> str:
    def parse(setting: Setting) -> str:
        if setting.value.lower() not in among:
            raise setting.invalid(f"one of {', '.join(among)}")
        return setting.value.lower()

    return read(*names, parse=parse, default=default)


def flag(*names: str, default: bool) -> bool:
    return choice(*names, among=("true", "false"), default=str(default).lower()) == "true"


def pairs(setting: Setting | None) -> dict[str, str]:
    """Parse OpenTelemetry's `key=value,key=value`, with percent escapes."""
    if setting is None:
        return {}
    found = {}
    for position, item in enumerate(setting.value.split(","), 1):
        key, equals, value = item.partition("=")
        if equals and key.strip():
            found[unquote(key.strip())] = unquote(value.strip())
        elif item.strip():
            # The value is left out, because it may hold a secret.
            warn(f"{setting.name} must be a list of key=value; item {position} is ignored")
    return found
