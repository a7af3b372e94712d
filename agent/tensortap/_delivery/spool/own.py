"""Moved to `SpoolRecovery.of` and `Settings.heartbeat_destinations`."""

from tensortap._delivery.destination import Destination
from tensortap._delivery.settings import Settings, _heartbeats_beside
from tensortap._delivery.spool.journal import Spool
from tensortap._delivery.spool.recovery import SpoolRecovery


def adopter_of(spool: Spool, settings: Settings) -> SpoolRecovery:
    return SpoolRecovery.of(settings)


def heartbeat_destinations(destinations: list[Destination]) -> list[Destination]:
    return list(dict.fromkeys(map(_heartbeats_beside, destinations)))
