"""The collector's settings. Flags beat TENSORTAP_* variables, which beat the TOML file."""

from tensortap_collector.settings.collector import Destination, Role, Settings
from tensortap_collector.settings.listener import MIB, ListenerSettings, Token
from tensortap_collector.settings.sources import StartupError, load, load_settings

__all__ = [
    "MIB",
    "Destination",
    "ListenerSettings",
    "Role",
    "Settings",
    "StartupError",
    "Token",
    "load",
    "load_settings",
]
