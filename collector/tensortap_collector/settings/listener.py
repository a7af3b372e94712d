"""The settings that a collector and a relay share, and the checks of their values."""

import itertools
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

MIB = 1 << 20


def split(value: object) -> object:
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


def check_url(url: str) -> str:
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
    return check_url(url).rstrip("/") if url else None


LinkBase = Annotated[str | None, AfterValidator(_check_link_base)]
Address = Annotated[str, AfterValidator(_check_address)]
Token = Annotated[SecretStr, AfterValidator(_check_token)]
HostName = Annotated[str, AfterValidator(_check_host_name)]


class ListenerSettings(BaseSettings):
    """The ports, and who may send how much to them."""

    model_config = SettingsConfigDict(
        env_prefix="TENSORTAP_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    grpc: Address = Field(
        default="127.0.0.1:4317", description="Where to serve OTLP/gRPC: HOST:PORT or `unix:PATH`."
    )
    http: Address = Field(
        default="127.0.0.1:4318",
        description="Where to serve OTLP/HTTP, `/metrics`, the API and the console.",
    )
    tls_cert_file: FilePath | None = Field(
        default=None, description="Serve TLS with this PEM certificate."
    )
    tls_key_file: FilePath | None = Field(default=None, description="Its key.")
    tls_client_ca_file: FilePath | None = Field(
        default=None, description="Require client certificates from these authorities."
    )
    ingest_token: Token | None = Field(default=None, description="Lets workers send.")
    read_token: Token | None = Field(default=None, description="Lets people and Prometheus read.")
    admin_token: Token | None = Field(default=None, description="Also allows changes.")
    insecure: bool = Field(default=False, description="Listen beyond loopback without tokens.")
    allowed_hosts: Annotated[tuple[HostName, ...], NoDecode, BeforeValidator(split)] = Field(
        default=(), description="More host names to answer under without tokens."
    )
    public_url: LinkBase = Field(
        default=None, description="Where people reach the HTTP port, for links."
    )
    max_request_bytes: ByteSize = Field(
        default=ByteSize(16 * MIB),
        ge=1024,
        le=256 * MIB,
        description="The largest request, after decompression.",
    )
    max_concurrent_requests: int = Field(
        default=8, gt=0, le=1024, description="How many requests are in memory at once."
    )
    max_requests_per_second: float | None = Field(
        default=None, gt=0, le=10**9, description="Senders beyond this are told to retry."
    )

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
        # `load` merges the sources itself, to say which of them holds a mistake.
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
