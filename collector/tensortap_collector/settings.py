"""The collector's settings. Flags beat TENSORTAP_* variables, which beat the TOML file."""

import difflib
import enum
import itertools
import os
import re
import ssl
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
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
from tensortap_collector.secret_file import read_secret

MIB = 1 << 20

_SECRET = re.compile(r"(.*_)?(token|password)|redis|webhook")

_LISTS = {
    "allowed_hosts": "a list of host names",
    "roles": 'a list, such as ["ingest", "query"]',
    "export": "a list of endpoints, or [[export]] tables",
    "grouping": "[[grouping]] tables in the config file",
    "webhook": "a URL, or a list of URLs",
}


class StartupError(Exception):
    """The collector cannot start. The message says why, is fit to print, and holds no secret."""


class Role(enum.StrEnum):
    INGEST = "ingest"
    EXPORT = "export"
    QUERY = "query"


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"\s*[!-~][\s!-~]*", token.get_secret_value(), re.ASCII):
        raise ValueError("expected printable ASCII, such as `openssl rand -hex 32` prints")
    return token


def _check_host_name(name: str) -> str:
    if not re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*", name):
        raise ValueError("expected a name with no scheme or port, or *.DOMAIN")
    return name.lower()


def _check_address(address: str) -> str:
    if re.fullmatch(r"unix:[^\0]+", address):
        return address
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:4317, or unix:PATH")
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


def _check_link_base(url: str | None) -> str | None:
    if url and re.search("[@?#]", url):
        raise ValueError("it goes into links, so it takes no credentials, query or fragment")
    return _check_url(url).rstrip("/") if url else None


_LinkBase = Annotated[str | None, AfterValidator(_check_link_base)]
Address = Annotated[str, AfterValidator(_check_address)]
Token = Annotated[SecretStr, AfterValidator(_check_token)]
_HostName = Annotated[str, AfterValidator(_check_host_name)]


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


class ListenerSettings(BaseSettings):
    """What a collector and a relay share: their ports, and who may send how much to them."""

    model_config = SettingsConfigDict(
        env_prefix="TENSORTAP_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    grpc: Address = "127.0.0.1:4317"
    http: Address = "127.0.0.1:4318"
    tls_cert_file: FilePath | None = None
    tls_key_file: FilePath | None = None
    tls_client_ca_file: FilePath | None = None
    ingest_token: Token | None = None
    read_token: Token | None = None
    admin_token: Token | None = None
    insecure: bool = False
    allowed_hosts: Annotated[tuple[_HostName, ...], NoDecode, BeforeValidator(_split)] = ()
    public_url: _LinkBase = None
    max_request_bytes: ByteSize = Field(default=ByteSize(16 * MIB), ge=1024, le=256 * MIB)
    max_concurrent_requests: int = Field(default=8, gt=0, le=1024)
    max_requests_per_second: float | None = Field(default=None, gt=0, le=10**9)

    def tokens(self, permission: str) -> list[str]:
        """A setting may hold several, so that one can be replaced without a gap."""
        secret: SecretStr | None = getattr(self, f"{permission}_token")
        return secret.get_secret_value().split() if secret else []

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

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if (self.tls_cert_file is None) != (self.tls_key_file is None):
            raise ValueError("tls_cert_file and tls_key_file go together")
        if self.tls_client_ca_file and not self.tls_cert_file:
            raise ValueError("tls_client_ca_file needs tls_cert_file and tls_key_file")
        for one, other in itertools.combinations(("ingest", "read", "admin"), 2):
            if set(self.tokens(one)) & set(self.tokens(other)):
                raise ValueError(f"{one}_token and {other}_token must differ")
        return self


class Settings(ListenerSettings):
    """Everything that a collector can be told. `load_settings` reads it from its sources."""

    data_dir: Annotated[Path, AfterValidator(_expand_home)] = Field(
        default_factory=_default_data_dir
    )
    redis: SecretStr | None = None
    export: Annotated[tuple[Destination, ...], NoDecode, BeforeValidator(_split)] = ()
    retention_seconds: int = Field(default=24 * 3600, gt=0, le=10**9)
    retention_bytes: ByteSize = Field(default=ByteSize(512 * MIB), ge=MIB, lt=2**50)
    heartbeat_seconds: float = Field(default=10, ge=0.05, le=600)
    grouping: Annotated[tuple[Rule, ...], NoDecode] = Field(default=(), max_length=200)
    webhook: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    jaeger_url: _LinkBase = None
    roles: Annotated[tuple[Role, ...], NoDecode, BeforeValidator(_split)] = Field(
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
            _check_url(url.get_secret_value())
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


S = TypeVar("S", bound=ListenerSettings)


def load_settings(config: Path | None = None, **flags: object) -> Settings:
    return load(Settings, config, **flags)


def load(model: type[S], config: Path | None = None, **flags: object) -> S:
    """Merge the TOML file, the environment and `flags`, in which None means not given.

    A secret setting may be given as NAME_file instead. Raise `StartupError`, naming the setting
    and where it came from, if one is unknown or bad.
    """
    secrets = [name for name in model.model_fields if _SECRET.fullmatch(name)]
    files = {
        f"{name}_file": os.getenv(f"TENSORTAP_{name.upper()}_FILE") or None for name in secrets
    }
    # Each source, weakest first, with the way that its user spells a setting's name.
    sources = [
        (_read_toml(config) if config else {}, lambda key: f"{config}: {key}"),
        (EnvSettingsSource(model)() | files, lambda key: f"TENSORTAP_{key.upper()}"),
        (flags, lambda key: f"--{key.replace('_', '-')}"),
    ]
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for source, spell in sources:
        given = {key: value for key, value in source.items() if value is not None}
        origins |= {key: spell(key) for key in given}  # type: ignore[no-untyped-call]
        for name in secrets:
            if (path := given.pop(f"{name}_file", None)) is None:
                continue
            if name in given:
                raise StartupError(f"{origins[name]} and {origins[f'{name}_file']}: give only one")
            origins[name] = origins[f"{name}_file"]
            try:
                given[name] = read_secret(Path(str(path)))
            except ValueError as error:
                raise StartupError(f"{origins[name]}: {error}") from None
        if "redis" in given and "data_dir" in given:
            raise StartupError(f"{origins['redis']} and {origins['data_dir']}: give only one")
        if "data_dir" in given:
            values.pop("redis", None)
        values |= given
    # Not left to pydantic-settings, which takes some underscored keywords as its own options.
    for key in values.keys() - model.model_fields.keys():
        raise StartupError(f"{origins[key]}: {_unknown(key, [*model.model_fields, *files])}")
    try:
        return model(**values)
    except ValidationError as error:
        raise StartupError(_explain(error.errors()[0], origins)) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        problem = f"{path}: not valid TOML: {error}"
        if pasted := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", text):
            name = unicodedata.name(pasted[0]).lower()
            problem += f"; it holds a {name}, which TOML allows only in strings and comments"
        raise StartupError(problem) from None


def _explain(problem: ErrorDetails, origins: dict[str, str]) -> str:
    if not problem["loc"]:  # about several settings, which it names
        return problem["msg"].removeprefix("Value error, ")
    key, *inner = problem["loc"]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in inner)
    if problem["type"] == "extra_forbidden":
        reason = _unknown(str(inner[-1]), (Rule if key == "grouping" else Destination).model_fields)
    elif problem["type"] == "tuple_type":
        reason = f"expected {_LISTS.get(str(key), 'a list')}"
    elif problem["type"] == "frozen_set_type":
        reason = 'expected a list, such as ["traces", "logs"]'
    else:
        reason = problem["msg"].removeprefix("Value error, ")
    return f"{origins.get(str(key), key)}{path}: {reason}"


def _unknown(key: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(key, known, n=1)
    return f"unknown setting; did you mean {near[0]}?" if near else "unknown setting"
