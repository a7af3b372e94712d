"""Reads environment variables by OpenTelemetry's rules. Every error names its variable."""

import os
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import unquote


class Setting(NamedTuple):
    """A variable or an argument of `init`, with its name."""

    name: str
    value: str

    def invalid(self, expected: str) -> ValueError:
        return ValueError(f"{self.name} must be {expected}, not {self.value!r}")


def first(*names: str) -> Setting | None:
    """Return the first of these variables that is set. Empty means unset."""
    for name in names:
        if value := os.environ.get(name, "").strip():
            return Setting(name, value)
    return None


def integer(*names: str, default: int, minimum: int = 0) -> int:
    setting = first(*names)
    if setting is None:
        return default
    if not (setting.value.isdecimal() and minimum <= float(setting.value) < 2**31):
        raise setting.invalid(f"a whole number from {minimum} to {2**31 - 1}")
    return int(setting.value)


def choice(setting: Setting | None, choices: Collection[str], *, default: str) -> str:
    if setting is None:
        return default
    if setting.value.lower() not in choices:
        raise setting.invalid(f"one of {', '.join(choices)}")
    return setting.value.lower()


def flag(*names: str, default: bool) -> bool:
    return choice(first(*names), ("true", "false"), default=str(default).lower()) == "true"


def pairs(setting: Setting | None) -> dict[str, str]:
    """Parse `key=value,key=value`, with percent escapes."""
    if setting is None:
        return {}
    found = {}
    for position, item in enumerate(setting.value.split(","), 1):
        key, equals, value = item.partition("=")
        if equals and key.strip():
            found[unquote(key.strip())] = unquote(value.strip())
        elif item.strip():
            # The value is left out, because it may hold a secret.
            raise ValueError(f"{setting.name} must be a list of key=value; item {position} is not")
    return found
