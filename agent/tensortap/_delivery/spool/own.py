"""The spool and the adopter that an agent's settings ask for."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from tensortap._delivery.destination import Destination
from tensortap._delivery.spool.directory import route_of
from tensortap._delivery.spool.journal import Spool, warn_unusable
from tensortap._delivery.spool.recovery import SpoolRecovery

if TYPE_CHECKING:
    from tensortap._delivery.settings import Settings

_HEARTBEAT_TIMEOUT = 5.0


def open_spool(settings: Settings) -> Spool | None:
    """Return None if there is to be none, or the disk allows none."""
    if settings.spool_root is None or not settings.destinations:
        return None
    try:
        route = route_of(settings.destinations)
        return Spool(settings.spool_root, route, limit=settings.spool_bytes)
    except OSError as error:
        warn_unusable(settings.spool_root, error)
        return None


def adopter_of(spool: Spool, settings: Settings) -> SpoolRecovery:
    return SpoolRecovery(spool.root, _with_heartbeats(settings), limit=spool.limit)


def deliver_orphans(settings: Settings, deadline: float) -> bool:
    """Deliver what dead processes left, and return whether that was done by `deadline`."""
    if settings.spool_root is None or not settings.destinations:
        return True
    try:
        settings.spool_root.prepare()
    except OSError:
        return False
    adopter = SpoolRecovery(
        settings.spool_root, _with_heartbeats(settings), limit=settings.spool_bytes
    )
    return adopter.sweep_until(deadline)


def heartbeat_destinations(destinations: list[Destination]) -> list[Destination]:
    """Where the Fleet service may be: beside each signal's receiver."""
    return list(dict.fromkeys(map(_beside, destinations)))


def _with_heartbeats(settings: Settings) -> list[Destination]:
    return settings.destinations + heartbeat_destinations(settings.destinations)


def _beside(destination: Destination) -> Destination:
    prefix, found, _ = destination.path.rpartition("/v1/")
    return dataclasses.replace(
        destination,
        signal="heartbeat",
        path=f"{prefix if found else ''}/v1/heartbeat",
        timeout=min(destination.timeout, _HEARTBEAT_TIMEOUT),
    )
