"""The collector's settings. Flags beat TENSORTAP_* variables, which beat the TOML file."""

from tensortap_collector.settings.collector import Role, Settings
from tensortap_collector.settings.destination import Destination
from tensortap_collector.settings.listener import ListenerSettings
from tensortap_collector.settings.sources import StartupError, load, load_settings
from tensortap_collector.settings.values import MIB, Token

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
