"""The hooks into the Python process itself."""

import sys

from tensortap._base import env
from tensortap.integrations import read_enabled
from tensortap.logs import config

_SPAWNING = ("--multiprocessing-fork", "from multiprocessing.forkserver import")


def captures_logging() -> str:
    return env.choice("TENSORTAP_CAPTURE_LOGGING", among=("true", "false", "all"), default="true")


def is_spawned() -> bool:
    """Whether `multiprocessing` started this Python, as a child or as its fork server."""
    return any(word.startswith(_SPAWNING) for word in sys.orig_argv)


def check_environment() -> None:
    """Raise ValueError, naming it, if a variable of these hooks or of the logger is invalid."""
    env.flag("TENSORTAP_FAULTHANDLER", default=True)
    captures_logging()
    read_enabled(None)
    config.read_initial({})
