"""The settings that only a collector has."""

import enum
import os
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    NoDecode,
)

from tensortap_collector.analyze.user_rules import Rule
from tensortap_collector.settings.destination import Destination
from tensortap_collector.settings.listener import ListenerSettings
from tensortap_collector.settings.values import MIB, LinkBase, check_url, split


class Role(enum.StrEnum):
    INGEST = "ingest"
    EXPORT = "export"
    QUERY = "query"


def _expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"cannot find the home folder {path.parts[0]}") from None


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "tensortap", "collector")


class Settings(ListenerSettings):
    """Everything that a collector can be told. `load_settings` reads it from its sources."""

    data_dir: Annotated[Path, AfterValidator(_expand_home)] = Field(
        default_factory=_default_data_dir
    )
    redis: SecretStr | None = None
    export: Annotated[tuple[Destination, ...], NoDecode, BeforeValidator(split)] = ()
    retention_seconds: int = Field(default=24 * 3600, gt=0, le=10**9)
    retention_bytes: ByteSize = Field(default=ByteSize(512 * MIB), ge=MIB, lt=2**50)
    heartbeat_seconds: float = Field(default=10, ge=0.05, le=600)
    grouping: Annotated[tuple[Rule, ...], NoDecode] = Field(default=(), max_length=200)
    webhook: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    jaeger_url: LinkBase = None
    roles: Annotated[tuple[Role, ...], NoDecode, BeforeValidator(split)] = Field(
        default=tuple(Role), min_length=1
    )
    workers: int = Field(default=1, ge=1, le=64)

    @field_validator("redis")
    @classmethod
    def _check_redis(cls, url: SecretStr | None) -> SecretStr | None:
        if url is None:
            return None
        text = url.get_secret_value()
        if not re.match(r"(rediss?(\+sentinel)?|unix)://", text):
            raise ValueError(
                "expected redis://HOST:PORT, rediss://HOST:PORT, unix:///PATH"
                " or redis+sentinel://HOST:PORT/MASTER"
            )
        # Such a password would be read as the host or port, and quoted in connection errors.
        if re.match(r"rediss?(\+sentinel)?://.*[/?#\[].*@", text):
            raise ValueError("percent-encode the password's special characters")
        return url

    @field_validator("webhook", mode="before")
    @classmethod
    def _split_webhooks(cls, value: object) -> object:
        # A URL may hold commas of its own.
        return re.sub(r",(?=\s|https?://)", " ", value).split() if isinstance(value, str) else value

    @field_validator("webhook")
    @classmethod
    def _check_webhooks(cls, urls: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        for url in urls:
            check_url(url.get_secret_value())
        return tuple(dict.fromkeys(urls))

    @field_validator("export")
    @classmethod
    def _check_names(cls, destinations: tuple[Destination, ...]) -> tuple[Destination, ...]:
        names = [destination.name for destination in destinations]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two destinations are named {name}; give each its own `name`")
        return destinations

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.workers > 1 and any(each.startswith("unix:") for each in (self.grpc, self.http)):
            raise ValueError("several workers cannot share a unix: address")
        return self
