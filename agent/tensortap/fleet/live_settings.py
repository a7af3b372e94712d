"""Applies the live settings that heartbeats bring back, and undoes each when it ends."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from tensortap._base.env import Setting as Named
from tensortap._base.guard import count, warn_once
from tensortap._base.records import Severity
from tensortap._core.agent import beat_soon
from tensortap._core.models import Watched, registry
from tensortap.logs import config
from tensortap_proto.fleet_pb2 import Setting

_MAX_SETTINGS = 256
_MAX_PATTERN, _MAX_WILDCARDS = 256, 4  # Matching takes longer with each wildcard.


class StepProfile(Protocol):
    """A profile of the next steps of some watches, which observes them until it is `done`."""

    id: str
    done: bool

    def cancel(self) -> None: ...

    def detach(self) -> None: ...


class LiveSettings:
    """The live settings in force in this worker, each until it expires.

    `set_ratio` takes a sample ratio, or None for the worker's own. `wake` asks for ticks.
    `profile` takes a setting's id, a number of steps and the watches, and starts profiling them.
    """

    def __init__(
        self,
        set_ratio: Callable[[float | None], None],
        wake: Callable[[], None],
        profile: Callable[[str, int, Sequence[Watched]], StepProfile],
    ) -> None:
        self._set_ratio, self._wake, self._start_profile = set_ratio, wake, profile
        self._lock = threading.RLock()
        self._settings: list[tuple[Setting, float]] = []  # each with the time when it expires
        self._closed = False
        # What is applied now.
        self._levels: dict[str, Severity] = {}
        self._ratio: float | None = None
        self._depths: dict[Watched, str] = {}
        self._profile: StepProfile | None = None
        self._profiled: deque[str] = deque(maxlen=4 * _MAX_SETTINGS)

    def ids(self) -> list[str]:
        return [setting.id for setting, _ in self._settings]

    def replace(self, settings: Sequence[Setting]) -> None:
        now, earlier = time.monotonic(), self.ids()
        valid = filter(_is_usable, settings[-_MAX_SETTINGS:])
        with self._lock:
            if not self._closed:
                self._settings = [(each, now + each.remaining_millis / 1000) for each in valid]
        if self.tick():
            self._wake()
        if self.ids() != earlier:
            beat_soon()  # so that whoever made the change sees it take effect

    def tick(self) -> bool:
        """Drop what has expired, reach new watches, and return whether any setting is left."""
        if not (self._settings or self._is_applied()):
            return False
        with self._lock:
            now = time.monotonic()
            self._settings = [(each, end) for each, end in self._settings if end > now]
            self._apply_levels()
            self._apply_ratio()
            self._apply_depths()
            self._apply_profile()
            return bool(self._settings)

    def close(self) -> None:
        with self._lock:
            self._closed, self._settings = True, []
            self.tick()

    def abandon(self) -> None:
        """A forked child is another worker, which starts from its own settings."""
        self._lock = threading.RLock()
        if profile := self._profile:
            self._profile = None
            profile.detach()
        self.close()

    def _is_applied(self) -> bool:
        return bool(self._levels or self._depths or self._profile) or self._ratio is not None

    def _of(self, kind: str) -> list[Setting]:
        return [setting for setting, _ in self._settings if setting.WhichOneof("value") == kind]

    def _apply_levels(self) -> None:
        rules = (setting.log_level for setting in self._of("log_level"))
        levels = {rule.pattern or config.DEFAULT: _severity(rule.level) for rule in rules}
        if levels != self._levels:
            self._levels = levels
            config.set_live(levels)

    def _apply_ratio(self) -> None:
        ratio = next((each.sample_ratio for each in reversed(self._of("sample_ratio"))), None)
        if ratio != self._ratio:
            self._ratio = ratio
            self._set_ratio(ratio)

    def _apply_depths(self) -> None:
        depths = {
            watch: setting.probe_depth
            for setting in self._of("probe_depth")
            for watch in _watches(setting)
        }
        earlier, self._depths = self._depths, depths
        for watch in earlier.keys() | depths.keys():
            if depths.get(watch) != earlier.get(watch):
                watch.set_probe_depth(depths.get(watch))

    def _apply_profile(self) -> None:
        if profile := self._profile:
            if profile.id not in self.ids():
                profile.cancel()
            if not profile.done:
                return
            self._profile = None
        for setting in self._of("profile_steps"):
            if setting.id not in self._profiled and (watches := _watches(setting)):
                self._profiled.append(setting.id)
                self._profile = self._start_profile(setting.id, setting.profile_steps, watches)
                return


def _watches(setting: Setting) -> list[Watched]:
    return [watch for watch in registry.watches() if setting.model in ("", watch.model[0])]


def _severity(level: str) -> Severity:
    return config.read_level(Named("level", level))


def _is_usable(setting: Setting) -> bool:
    if _is_valid(setting):
        return True
    count("live_settings.ignored")
    message = f"tensortap ignores the live setting {setting.id[:64]!r}: it is unknown or invalid"
    warn_once(("live setting", setting.id), message)
    return False


def _is_valid(setting: Setting) -> bool:
    match setting.WhichOneof("value"):
        case "log_level":
            pattern = setting.log_level.pattern
            try:
                _severity(setting.log_level.level)
            except ValueError:
                return False
            return len(pattern) <= _MAX_PATTERN and pattern.count("*") <= _MAX_WILDCARDS
        case "sample_ratio":
            return 0 <= setting.sample_ratio <= 1
        case "probe_depth":
            return setting.probe_depth in ("blocks", "leaves")
        case "profile_steps":
            return setting.profile_steps > 0
    return False
