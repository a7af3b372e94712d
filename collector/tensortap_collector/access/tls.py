"""TLS for both ports. Renewed files are picked up by the next connection."""

import logging
import ssl
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import grpc

from tensortap_collector.settings import ListenerSettings, StartupError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loaded:
    """One version of the certificates, in the form that each server takes."""

    for_http: ssl.SSLContext
    for_grpc: grpc.ServerCertificateConfiguration


class Certificates:
    """A server's certificate files, loaded for HTTP and for gRPC."""

    def __init__(self, cert_file: Path, key_file: Path, client_ca_file: Path | None) -> None:
        self._cert_file = cert_file
        self._key_file = key_file
        self._client_ca_file = client_ca_file
        self._lock = threading.Lock()  # gRPC asks from threads of its own
        self._version = self._version_on_disk()
        self._loaded = self._load()

    @classmethod
    def of(cls, settings: ListenerSettings) -> Self | None:
        """None without TLS. Raise `StartupError` if the files are of no use."""
        if not (settings.tls_cert_file and settings.tls_key_file):
            return None
        return cls(settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file)

    def for_http(self) -> ssl.SSLContext:
        def use_current(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self._current().for_http

        context = self._current().for_http
        context.sni_callback = use_current  # called also when the client sends no name
        return context

    def for_grpc(self) -> grpc.ServerCredentials:
        given = self._current()

        def fetch_if_renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            previous, given = given, self._current()
            return None if given is previous else given.for_grpc

        return grpc.dynamic_ssl_server_credentials(
            given.for_grpc,
            fetch_if_renewed,  # type: ignore[arg-type]
            require_client_authentication=self._client_ca_file is not None,
        )

    def _current(self) -> _Loaded:
        with self._lock:
            if (version := self._version_on_disk()) != self._version:
                self._version = version
                try:
                    self._loaded = self._load()
                    log.info("Loaded the renewed TLS certificates")
                except StartupError as error:  # such as between the writes of the two files
                    log.warning("Keeping the earlier TLS certificates. %s", error)
            return self._loaded

    def _version_on_disk(self) -> list[tuple[int, int, int]]:
        paths = (self._cert_file, self._key_file, self._client_ca_file)
        try:
            stats = [path.stat() for path in paths if path]
        except OSError:
            return []
        return [(each.st_ino, each.st_ctime_ns, each.st_size) for each in stats]

    def _load(self) -> _Loaded:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 or later
        try:
            # With no password at all, an encrypted key would prompt on the terminal.
            context.load_cert_chain(self._cert_file, self._key_file, password="")
            pair = self._key_file.read_bytes(), self._cert_file.read_bytes()
        except OSError as error:
            raise StartupError(
                f"Cannot use {self._cert_file} and {self._key_file} as a PEM certificate and its "
                f"unencrypted key: {error.strerror}"
            ) from None
        authorities = None
        if self._client_ca_file:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self._client_ca_file)
                authorities = self._client_ca_file.read_bytes()
            except OSError as error:
                raise StartupError(
                    f"Cannot use {self._client_ca_file} as PEM certificates: {error.strerror}"
                ) from None
        return _Loaded(context, grpc.ssl_server_certificate_configuration([pair], authorities))
