"""The relay's settings, from the same sources as a collector's."""

import os
import re
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, FilePath, field_validator, model_validator

from tensortap._delivery.destination import Destination, Signal, Tls
from tensortap._delivery.spool.directory import Root, digest, owner_of
from tensortap._delivery.spool.journal import DEFAULT_BYTES
from tensortap_collector.settings import ListenerSettings, Token

_UPSTREAM = "grpc://HOST:PORT or http://HOST:PORT (grpcs, https for TLS), or unix:PATH"
_TIMEOUT = 30.0  # A collector may let a large batch wait, and then takes seconds over it.


class RelaySettings(ListenerSettings):
    """Where a relay listens, keeps batches and forwards them."""

    upstream: str = Field(
        default="",
        description="Required: the collector, as `grpc://HOST:PORT`, `http://HOST:PORT` or "
        "`unix:PATH`.",
    )
    upstream_token: Token | None = Field(default=None, description="The collector's ingest token.")
    upstream_ca_file: FilePath | None = Field(
        default=None, description="PEM certificates to trust."
    )
    upstream_cert_file: FilePath | None = Field(
        default=None, description="A certificate for mutual TLS."
    )
    upstream_key_file: FilePath | None = Field(default=None, description="Its key.")
    upstream_compression: Literal["none", "gzip"] = Field(default="none", description="Or `gzip`.")
    spool_dir: Path | None = Field(
        default=None, description="Where batches wait; by default the agent's spool."
    )
    spool_bytes: ByteSize = Field(
        default=ByteSize(DEFAULT_BYTES), ge=65_536, lt=2**50, description="How much may wait."
    )
    relay_name: str | None = Field(
        default=None,
        min_length=1,
        max_length=256,
        description="Its name in the fleet; by default its host and gRPC port.",
    )
    drain_seconds: float = Field(
        default=10, ge=0, le=3600, description="How long it goes on delivering after SIGTERM."
    )

    @property
    def spool_root(self) -> Root:
        return Root(self.spool_dir) if self.spool_dir else Root.default()

    @property
    def spool_owner(self) -> str:
        """What tells this relay's directories from another's in the default spool.

        It is the address if that is fixed: what was acknowledged must survive a new token.
        """
        if self.grpc.endswith(":0"):
            return owner_of([self.upstream_for("logs")])
        return digest(self.grpc)

    def upstream_for(self, signal: Signal) -> Destination:
        socket = socket_path(self.upstream)
        url = urlsplit("grpc://localhost" if socket else self.upstream)
        token = self.upstream_token and self.upstream_token.get_secret_value().split()[0]
        return Destination(
            signal=signal,
            protocol="grpc" if url.scheme.startswith("grpc") else "http/protobuf",
            host=url.hostname or "",
            port=url.port or (443 if url.scheme == "https" else 80),
            path=f"{url.path}/v1/{signal}",
            tls=self._tls if url.scheme in ("grpcs", "https") else None,
            headers=(("authorization", f"Bearer {token}"),) if token else (),
            timeout=_TIMEOUT,
            gzip=self.upstream_compression == "gzip",
            socket=socket,
        )

    @property
    def _tls(self) -> Tls:
        return Tls(self.upstream_ca_file, self.upstream_cert_file, self.upstream_key_file)

    @field_validator("upstream")
    @classmethod
    def _check_upstream(cls, upstream: str) -> str:
        if not upstream or socket_path(upstream):
            return upstream
        if re.search("[@?#]", upstream):  # It appears in logs.
            raise ValueError("it takes no credentials or query; set upstream_token")
        url = urlsplit(upstream := upstream.rstrip("/"))
        if not (re.fullmatch(r"(grpc|http)s?://[!-~]+", upstream) and url.hostname):
            raise ValueError(f"expected {_UPSTREAM}")
        if not re.fullmatch(r"([\w-]{1,63}(\.|$))+|[0-9a-f:.]*:[0-9a-f:.]*", url.hostname):
            raise ValueError("its host is not a name or an address")
        if url.port == 0 or (url.scheme.startswith("grpc") and (url.path or not url.port)):
            raise ValueError(f"expected {url.scheme}://HOST:PORT")
        if suffix := re.search(r"/v1/(traces|logs|metrics)$", url.path):
            raise ValueError(f"leave out {suffix[0]}, which is appended")
        return upstream

    @field_validator("spool_dir")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.expanduser(path)).absolute()

    @model_validator(mode="after")
    def _check_way_up(self) -> Self:
        if not self.upstream:
            raise ValueError(f"a relay needs --upstream: {_UPSTREAM}")
        if (self.upstream_cert_file is None) != (self.upstream_key_file is None):
            raise ValueError("upstream_cert_file and upstream_key_file go together")
        if self._tls != Tls():
            if not self.upstream.startswith(("grpcs:", "https:")):
                raise ValueError("upstream certificates need a grpcs:// or https:// upstream")
            try:
                self._tls.context()
            except OSError as error:
                raise ValueError(f"cannot load the upstream certificates as PEM: {error}") from None
        return self


def socket_path(address: str) -> str | None:
    path = address.removeprefix("unix:").removeprefix("//")
    return str(Path(path).absolute()) if path and address.startswith("unix:") else None
