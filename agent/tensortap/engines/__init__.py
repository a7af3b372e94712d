"""Plugins for serving engines. They start the agent, so they are a layer above `_api`."""

import functools
import importlib

from tensortap._base import env
from tensortap._base.guard import guard, warn_once

_MODES = ("0", "false", "1", "true", "layers")


def enable(engine: str, variable: str) -> None:
    """Turn on the plugin of an engine, such as "vLLM", if `variable` says so. Never raises."""
    with guard:
        try:
            mode = env.choice(variable, among=_MODES, default="0")
            if mode not in ("0", "false"):
                _enable(engine.lower(), layers=mode == "layers")
        except ValueError as error:
            warn_once((engine, "settings"), f"tensortap's {engine} plugin is off: {error}")


@functools.cache
def _enable(package: str, *, layers: bool) -> None:
    importlib.import_module(f"{__name__}.{package}.plugin").enable(layers=layers)
