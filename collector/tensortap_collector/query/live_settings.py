"""The routes that list, add and end live settings."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.values import MAX_NAME
from tensortap_collector.query.params import (
    BadParameter,
    Json,
    NotFound,
    Parameters,
    json_body,
    route,
)
from tensortap_collector.query.shapes import timestamp
from tensortap_collector.store import Store
from tensortap_collector.store.live_settings import (
    MAX_SETTINGS,
    LiveSetting,
)
from tensortap_proto.fleet_pb2 import Setting

_SETTING_VALUES = ("log_level", "sample_ratio", "probe_depth", "profile_steps")
_MAX_WILDCARDS = 4  # agents ignore a pattern with more
_REASONS = {  # where pydantic's own would speak of Python
    "extra_forbidden": "unknown field",
    "model_type": 'must be an object such as {"pattern": "*", "level": "info"}',
}
_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _LogLevel(_Strict):
    pattern: _Name = "*"
    level: Literal["verbose", "info", "warning", "error", "fatal"]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pattern.count("*") > _MAX_WILDCARDS:
            raise ValueError(f"a pattern takes at most {_MAX_WILDCARDS} wildcards")
        return self


class _NewSetting(_Strict):
    service: _Name | None = None
    model: _Name | None = None
    worker: _Name | None = None
    seconds: float = Field(default=900, ge=1, le=24 * 3600)
    log_level: _LogLevel | None = None
    sample_ratio: float | None = Field(default=None, ge=0, le=1)
    probe_depth: Literal["blocks", "leaves"] | None = None
    profile_steps: int | None = Field(default=None, ge=1, le=100)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.service or self.model or self.worker):
            raise ValueError("say whom it is for: a service, a model or a worker")
        if sum(getattr(self, name) is not None for name in _SETTING_VALUES) != 1:
            raise ValueError(f"give exactly one of {', '.join(_SETTING_VALUES)}")
        return self


def routes(store: Store) -> list[Route]:
    return [
        route(store, "settings", _settings),
        route(store, "settings", _add_setting, method="POST"),
        route(store, "settings/{id}", _remove_setting, method="DELETE"),
    ]


async def _settings(store: Store, request: Request) -> Json:
    """The live `settings`, each with `id`, `created_at`, `expires_at` and how many `workers` have
    applied it.
    """
    # There are few, so one page holds them all.
    Parameters(request)
    settings = await store.fleet.settings.all()
    live = await store.fleet.heartbeats.live() if settings else []
    applied = Counter(one for stored in live for one in set(stored.heartbeat.settings))
    shaped = [_setting(one) | {"workers": applied[one.setting.id]} for one in settings]
    return {"settings": shaped, "next_cursor": None}


async def _add_setting(store: Store, request: Request) -> Json:
    """Add a live setting. The body has targets (`service`, `model`, `worker`), `seconds`, and one
    of `log_level` (`pattern`, `level`), `sample_ratio`, `probe_depth`, `profile_steps`.
    """
    Parameters(request)
    try:
        wanted = _NewSetting.model_validate(await json_body(request))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        reason = _REASONS.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
        raise BadParameter(f"{where!a}: {reason}" if where else reason) from None
    added = await store.fleet.settings.add(
        Setting(**wanted.model_dump(include={"model", *_SETTING_VALUES}, exclude_none=True)),
        service=wanted.service or "",
        worker=wanted.worker or "",
        seconds=wanted.seconds,
    )
    if added is None:
        raise BadParameter(f"there are {MAX_SETTINGS} live settings already; remove one first")
    return _setting(added)


async def _remove_setting(store: Store, request: Request) -> Json:
    """End a live setting."""
    Parameters(request)
    removed = await store.fleet.settings.remove(request.path_params["id"].lower())
    if removed is None:
        raise NotFound("there is no such setting; it may have expired")
    return _setting(removed)


def _setting(live: LiveSetting) -> Json:
    setting = live.setting
    chosen = setting.WhichOneof("value")
    values = {name: getattr(setting, name) if name == chosen else None for name in _SETTING_VALUES}
    if level := values["log_level"]:
        values["log_level"] = {"pattern": level.pattern, "level": level.level}
    return {
        "id": setting.id,
        "service": live.service or None,
        "model": setting.model or None,
        "worker": live.worker or None,
        **values,
        "created_at": timestamp(live.created * 1000),
        "expires_at": timestamp(live.expires * 1000),
    }
