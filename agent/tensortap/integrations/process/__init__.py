"""The hooks into the Python process itself."""

from tensortap._base import env
from tensortap.integrations import read_enabled
from tensortap.logs import config


def captures_logging() -> bool:
    return env.flag("TENSORTAP_CAPTURE_LOGGING", default=True)


def check_environment() -> None:
    """Raise ValueError, naming it, if a variable of these hooks or of the logger is invalid."""
    env.flag("TENSORTAP_FAULTHANDLER", default=True)
    captures_logging()
    read_enabled(None)
    config.read_initial({})
