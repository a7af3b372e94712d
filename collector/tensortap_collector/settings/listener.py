"""The settings that a collector and a relay share."""

import itertools
from typing import Annotated, Any, Self

from pydantic import (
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

from tensortap_collector.settings.values import MIB, Address, HostName, LinkBase, Token, split


class ListenerSettings(BaseSettings):
    """The ports, and who may send how much to them."""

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
    allowed_hosts: Annotated[tuple[HostName, ...], NoDecode, BeforeValidator(split)] = ()
    public_url: LinkBase = None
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
