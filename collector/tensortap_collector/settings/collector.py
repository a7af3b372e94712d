"""The settings that only a collector has, with its `[[export]]` tables."""

import enum
import os
import re
import ssl
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

import xxhash
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    FilePath,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import NoDecode

from tensortap_collector.analyze.grouping import Rule
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.settings.listener import MIB, LinkBase, ListenerSettings, check_url, split


class Destination(BaseModel):
    """An OTLP receiver to export to. Redis remembers its progress under `name`."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    endpoint: str = Field(
        description="Required: `grpc://HOST:PORT` or `http://HOST:PORT`, or `grpcs` or `https`."
    )
    name: str = Field(
        min_length=1, description="Its backlog is kept under this name, by default the endpoint."
    )
    signals: frozenset[Signal] = Field(
        default=frozenset(Signal), min_length=1, description="What it gets."
    )
    headers: dict[str, SecretStr] = Field(default={}, description="Sent with every request.")
    compression: Literal["none", "gzip"] = Field(default="none", description="Or `gzip`.")
    drop_when_full: bool = Field(
        default=False, description="Lose its backlog instead of moving it to the disk."
    )
    timeout_seconds: float = Field(default=10, gt=0, le=3600, description="For each attempt.")
    ca_file: FilePath | None = Field(default=None, description="PEM certificates to trust.")
    cert_file: FilePath | None = Field(default=None, description="A certificate for mutual TLS.")
    key_file: FilePath | None = Field(default=None, description="Its key.")

    @property
    def uses_grpc(self) -> bool:
        return self.endpoint.startswith("grpc")

    @property
    def uses_tls(self) -> bool:
        return self.endpoint.startswith(("grpcs:", "https:"))

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_file)
        if self.cert_file:
            # With no password at all, an encrypted key would prompt on the terminal.
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        return context

    @model_validator(mode="before")
    @classmethod
    def _name_after_endpoint(cls, value: object) -> object:
        if isinstance(value, str):
            value = {"endpoint": value}
        if isinstance(value, dict) and isinstance(value.get("endpoint"), str):
            return {"name": value["endpoint"].rstrip("/"), **value}
        return value

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str) -> str:
        endpoint = endpoint.rstrip("/")
        # The endpoint appears in logs and metrics.
        if "@" in endpoint or "?" in endpoint:
            raise ValueError("an endpoint takes no credentials or query; put them in `headers`")
        if not re.fullmatch(r"(grpc|http)s?://[!-~]+", endpoint):
            raise ValueError("expected grpc://HOST:PORT or http://HOST:PORT (grpcs, https for TLS)")
        url = urlsplit(endpoint)
        if not url.hostname or url.port == 0:
            raise ValueError("expected a host and a port")
        if url.scheme.startswith("grpc") and (url.path or url.port is None):
            raise ValueError(f"expected {url.scheme}://HOST:PORT, with no path")
        if suffix := re.search(r"/v1/(traces|logs|metrics)$", url.path):
            raise ValueError(f"leave out {suffix[0]}, which is appended; `signals` picks signals")
        return endpoint

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        # Checked here because gRPC and HTTP libraries quote a bad value in their errors.
        for name, value in headers.items():
            if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
                raise ValueError("a header's name takes letters, digits and _ . - only")
            if name.lower().endswith("-bin"):
                raise ValueError(f"{name} names a binary header, and only text is supported")
            if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", value.get_secret_value()):
                raise ValueError(f"{name} must be printable ASCII, with no space around it")
        return {name.lower(): value for name, value in headers.items()}

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("cert_file and key_file go together")
        if (self.ca_file or self.cert_file) and not self.uses_tls:
            raise ValueError("certificates need a grpcs:// or https:// endpoint")
        if self.ca_file or self.cert_file:
            try:
                self.tls_context()
            except OSError as error:
                raise ValueError(f"cannot load the certificates as PEM: {error}") from None
        return self


class Role(enum.StrEnum):
    """A part of a collector's work, which `--roles` can give to separate collectors."""

    INGEST = "ingest"
    EXPORT = "export"
    QUERY = "query"


DetectorName = Literal["weights", "canaries", "layers", "outputs", "rollouts", "slow"]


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
        default_factory=_default_data_dir,
        description="The private Redis's files; by default `tensortap/collector` in "
        "`XDG_DATA_HOME` or `~/.local/share`.",
    )
    redis: SecretStr | None = Field(
        default=None, description="The URL of a Redis to use instead of a private one."
    )
    export: Annotated[tuple[Destination, ...], NoDecode, BeforeValidator(split)] = Field(
        default=(), description="Endpoints to forward to, or `[[export]]` tables."
    )
    backlog_dir: Annotated[Path, AfterValidator(_expand_home)] | None = Field(
        default=None, description="Where backlogs overflow to; by default in `data_dir`."
    )
    backlog_bytes: ByteSize = Field(
        default=ByteSize(4096 * MIB),
        ge=MIB,
        lt=2**50,
        description="How much of it each destination may take.",
    )
    retention_seconds: int = Field(
        default=24 * 3600, gt=0, le=10**9, description="How long batches are kept."
    )
    retention_bytes: ByteSize = Field(
        default=ByteSize(512 * MIB),
        ge=MIB,
        lt=2**50,
        description="The budget for everything in Redis.",
    )
    heartbeat_seconds: float = Field(
        default=10, ge=0.05, le=600, description="How often workers send a heartbeat."
    )
    disabled_detectors: Annotated[tuple[DetectorName, ...], NoDecode, BeforeValidator(split)] = (
        Field(default=(), description="Fleet checks not to run.")
    )
    grouping: Annotated[tuple[Rule, ...], NoDecode] = Field(
        default=(), max_length=200, description="`[[grouping]]` tables, in the file only."
    )
    webhook: Annotated[tuple[SecretStr, ...], NoDecode] = Field(
        default=(), description="URLs to tell of new and regressed issues."
    )
    jaeger_url: LinkBase = Field(
        default=None, description="Jaeger's UI, for links from the console."
    )
    roles: Annotated[tuple[Role, ...], NoDecode, BeforeValidator(split)] = Field(
        default=tuple(Role), min_length=1, description="What this collector does."
    )
    workers: int = Field(default=1, ge=1, le=64, description="How many processes serve the ports.")

    @property
    def backlog_folder(self) -> Path:
        if self.backlog_dir or not self.redis:
            return self.backlog_dir or self.data_dir / "backlog"
        # Collectors of different stores may share the default `data_dir`, but not their batches.
        url = urlsplit(self.redis.get_secret_value())
        store = url.netloc.rpartition("@")[2] + url.path
        return self.data_dir / f"backlog-{xxhash.xxh3_64_hexdigest(store.encode())}"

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
