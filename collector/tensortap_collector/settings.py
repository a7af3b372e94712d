"""The collector's settings. Flags beat TENSORTAP_* variables, which beat the TOML file."""

import difflib
import os
import re
import ssl
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from tensortap_collector.analyze.user_rules import Rule
from tensortap_collector.batch import Signal

MIB = 1 << 20

_LISTS = {
    "export": "a list of endpoints, or [[export]] tables",
    "grouping": "[[grouping]] tables in the config file",
    "webhook": "a URL, or a list of URLs",
}


class StartupError(Exception):
    """The collector cannot start. The message says why, is fit to print, and holds no secret."""


def _check_address(address: str) -> str:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:4317")
    return address


def _expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"cannot find the home folder {path.parts[0]}") from None


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "tensortap", "collector")


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = re.fullmatch(r"https?://[!-~]+", url) and parts.hostname and parts.port != 0
    except ValueError:  # its message quotes the URL, which may be a secret
        valid = False
    if not valid:
        raise ValueError("expected a URL that starts with http:// or https://")
    return url


Address = Annotated[str, AfterValidator(_check_address)]


class Destination(BaseModel):
    """An OTLP receiver to export to. Redis remembers its progress under `name`."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    endpoint: str
    name: str = Field(min_length=1)  # the endpoint, unless given
    signals: frozenset[Signal] = Field(default=frozenset(Signal), min_length=1)
    headers: dict[str, SecretStr] = {}
    compression: Literal["none", "gzip"] = "none"
    drop_when_full: bool = False
    timeout_seconds: float = Field(default=10, gt=0, le=3600)
    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None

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


class Settings(BaseSettings):
    """Everything that a collector can be told. `load_settings` reads it from its sources."""

    model_config = SettingsConfigDict(
        env_prefix="TENSORTAP_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    grpc: Address = "127.0.0.1:4317"
    http: Address = "127.0.0.1:4318"
    data_dir: Annotated[Path, AfterValidator(_expand_home)] = Field(
        default_factory=_default_data_dir
    )
    redis: SecretStr | None = None
    export: Annotated[tuple[Destination, ...], NoDecode] = ()
    retention_seconds: int = Field(default=24 * 3600, gt=0, le=10**9)
    retention_bytes: ByteSize = Field(default=ByteSize(512 * MIB), ge=MIB, lt=2**50)
    max_request_bytes: ByteSize = Field(default=ByteSize(16 * MIB), ge=1024, le=256 * MIB)
    max_concurrent_requests: int = Field(default=8, gt=0, le=1024)
    heartbeat_seconds: float = Field(default=10, ge=0.05, le=600)
    grouping: Annotated[tuple[Rule, ...], NoDecode] = Field(default=(), max_length=200)
    webhook: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    public_url: str | None = None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: Any,
        **__: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `load_settings` merges the sources itself, to say which of them holds a mistake.
        return (init_settings,)

    @field_validator("redis")
    @classmethod
    def _check_redis(cls, url: SecretStr | None) -> SecretStr | None:
        if url is None:
            return None
        text = url.get_secret_value()
        if not text.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("expected redis://HOST:PORT, rediss://HOST:PORT or unix:///PATH")
        # Such a password would be read as the host or port, and quoted in connection errors.
        if re.match(r"rediss?://.*[/?#\[].*@", text):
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
            _check_url(url.get_secret_value())
        return tuple(dict.fromkeys(urls))

    @field_validator("public_url")
    @classmethod
    def _check_public_url(cls, url: str | None) -> str | None:
        if url and re.search("[@?#]", url):
            raise ValueError("it goes into links, so it takes no credentials, query or fragment")
        return _check_url(url).rstrip("/") if url else None

    @field_validator("export", mode="before")
    @classmethod
    def _split_endpoints(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("export")
    @classmethod
    def _check_names(cls, destinations: tuple[Destination, ...]) -> tuple[Destination, ...]:
        names = [destination.name for destination in destinations]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two destinations are named {name}; give each its own `name`")
        return destinations


def load_settings(config: Path | None = None, **flags: object) -> Settings:
    """Merge the TOML file, the environment and `flags`, in which None means not given.

    Raise `StartupError`, naming the setting and where it came from, if one is unknown or bad.
    """
    # Each source, weakest first, with the way that its user spells a setting's name.
    sources = [
        (_read_toml(config) if config else {}, lambda key: f"{config}: {key}"),
        (EnvSettingsSource(Settings)(), lambda key: f"TENSORTAP_{key.upper()}"),
        (flags, lambda key: f"--{key.replace('_', '-')}"),
    ]
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for source, spell in sources:
        given = {key: value for key, value in source.items() if value is not None}
        origins |= {key: spell(key) for key in given}  # type: ignore[no-untyped-call]
        if "redis" in given and "data_dir" in given:
            raise StartupError(f"{origins['redis']} and {origins['data_dir']}: give only one")
        if "data_dir" in given:
            values.pop("redis", None)
        values |= given
    # Not left to pydantic-settings, which takes some underscored keywords as its own options.
    for key in values.keys() - Settings.model_fields.keys():
        raise StartupError(f"{origins[key]}: {_unknown(key, Settings)}")
    try:
        return Settings(**values)
    except ValidationError as error:
        raise StartupError(_explain(error.errors()[0], origins)) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path}: not valid TOML: {error}") from None


def _explain(problem: ErrorDetails, origins: dict[str, str]) -> str:
    key, *inner = problem["loc"]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in inner)
    if problem["type"] == "extra_forbidden":
        reason = _unknown(str(inner[-1]), Rule if key == "grouping" else Destination)
    elif problem["type"] == "tuple_type":
        reason = f"expected {_LISTS[str(key)]}"
    elif problem["type"] == "frozen_set_type":
        reason = 'expected a list, such as ["traces", "logs"]'
    else:
        reason = problem["msg"].removeprefix("Value error, ")
    return f"{origins.get(str(key), key)}{path}: {reason}"


def _unknown(key: str, model: type[BaseModel]) -> str:
    near = difflib.get_close_matches(key, model.model_fields, n=1)
    return f"unknown setting; did you mean {near[0]}?" if near else "unknown setting"
