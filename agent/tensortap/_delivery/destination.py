"""Where and how one signal is sent, read from the OTEL_EXPORTER_OTLP_* variables."""

import contextlib
import importlib
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias
from urllib.parse import quote, urlsplit

from tensortap._base import env

Signal: TypeAlias = Literal["traces", "logs", "metrics", "heartbeat"]
Headers: TypeAlias = tuple[tuple[str, str], ...]

_HEADER_NAME = re.compile(r"[0-9a-z_.-]+")
_HEADER_VALUE = re.compile(r"[ -~]*")
_TOKEN = re.compile(r"[!-~]{1,8192}")
_LONGEST_SOCKET_PATH = 103  # bytes, on macOS; Linux takes 107
_GRPC_PORT, _HTTP_PORT = 4317, 4318
_SHORTEST_TIMEOUT_MS = 100


@dataclass(frozen=True, slots=True)
class Tls:
    """PEM files. Without a `certificate`, the system's authorities are trusted."""

    certificate: Path | None = None
    client_certificate: Path | None = None
    client_key: Path | None = None

    def context(self) -> ssl.SSLContext:
        roots = self.certificate or os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") or None
        context = ssl.create_default_context(cafile=roots)
        # Python 3.13's default, which many a company's own authority does not meet.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if roots is None and ssl.get_default_verify_paths().cafile is None:
            with contextlib.suppress(ImportError):  # A slim image may have no authorities.
                context.load_verify_locations(importlib.import_module("certifi").where())
        if self.client_certificate:
            # With no password given, OpenSSL would ask the terminal for one.
            context.load_cert_chain(self.client_certificate, self.client_key, password="")
        return context


@dataclass(frozen=True, slots=True)
class Destination:
    """One receiver of one signal, and how to talk to it."""

    signal: Signal
    protocol: Literal["grpc", "http/protobuf"]
    host: str
    port: int
    path: str = ""  # HTTP only
    tls: Tls | None = None
    headers: Headers = field(default=(), repr=False)
    timeout: float = 10.0
    gzip: bool = False
    socket: str | None = None  # the path of a Unix socket, which takes the place of the port
    token_file: Path | None = None  # where the token in `headers` came from

    @property
    def address(self) -> str:
        if self.socket is not None:
            return f"unix:{self.socket}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def current_headers(self) -> Headers:
        """A token's file is read for each request, so that it can be replaced at any time."""
        if self.token_file is not None:
            with contextlib.suppress(ValueError):  # It is being replaced.
                return _with_token(self.headers, _read_token(self.token_file))
        return self.headers


class _Endpoint(NamedTuple):
    name: str  # of the argument or variable
    scheme: str = ""
    host: str = "127.0.0.1"
    port: int | None = None
    path: str = ""
    socket: str | None = None


def read_destination(
    signal: Signal, endpoint: str | None, *, token: str | None = None, longest: float = 0
) -> Destination:
    """`endpoint` and `token` beat the variables. `longest`, unless 0, caps the timeout."""

    def variables(option: str) -> tuple[str, str]:
        return f"OTEL_EXPORTER_OTLP_{signal.upper()}_{option}", f"OTEL_EXPORTER_OTLP_{option}"

    if endpoint is None:
        to = env.read(*variables("ENDPOINT"), parse=_parse_endpoint, default=_Endpoint("endpoint"))
    else:
        to = _parse_endpoint(env.Setting("endpoint", str(endpoint or "127.0.0.1").strip()))
    is_grpc = _is_grpc(to, variables("PROTOCOL"))

    tls = _read_tls(
        *(
            env.first(*variables(name))
            for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
        )
    )
    # OpenTelemetry's variables mean TLS unless told otherwise, and its headers may hold tokens.
    by_variables = to.name != "endpoint" or env.first(*variables("INSECURE")) is not None
    expects_tls = tls != Tls() or (by_variables and not is_loopback(to.host))
    insecure = env.flag(*variables("INSECURE"), default=bool(to.socket) or not expects_tls)
    path = "" if is_grpc else to.path
    if to.socket or to.name != variables("ENDPOINT")[0]:
        path = f"{path.rstrip('/')}/v1/{signal}"

    headers, token_file = _authorize(_read_headers(env.first(*variables("HEADERS"))), token)
    timeouts = (read_timeout(*variables("TIMEOUT"), default=10), longest)
    compression = env.choice(*variables("COMPRESSION"), among=("none", "gzip"), default="none")
    usual_port = _GRPC_PORT if is_grpc else _HTTP_PORT
    return Destination(
        signal=signal,
        protocol="grpc" if is_grpc else "http/protobuf",
        host=to.host,
        port=to.port or {"https": 443, "http": 80}.get(to.scheme, usual_port),
        path=path or "/",
        tls=tls if to.scheme == "https" or not (to.scheme or insecure) else None,
        headers=headers,
        timeout=min(filter(None, timeouts), default=2**31 / 1000),  # 0 means no limit
        gzip=compression == "gzip",
        socket=to.socket,
        token_file=token_file,
    )


def read_timeout(*names: str, default: float) -> float:
    """Return seconds. The specification has milliseconds here, but Python's SDK reads seconds."""

    def parse(setting: env.Setting) -> float:
        given = env.number(setting, most=2**31 - 1)
        if not 0 < given < _SHORTEST_TIMEOUT_MS:
            return given / 1000
        env.warn(f"{setting.name}={given:g} is too short as milliseconds; it is read as seconds")
        return given

    return env.read(*names, parse=parse, default=default)


def _is_grpc(to: _Endpoint, variables: tuple[str, str]) -> bool:
    """Where the variables name no protocol that we speak, the endpoint decides."""
    chosen = env.choice(*variables, among=("grpc", "http/protobuf"), default="")
    has_path = bool(to.path.strip("/"))
    if not chosen:
        named = env.first(*variables)
        # Such as http/json, whose receivers take protobuf too.
        wants_http = named and named.value.lower().startswith("http") and to.scheme
        is_http = has_path or to.port == _HTTP_PORT or (wants_http and to.port != _GRPC_PORT)
        return to.scheme == "grpc" or not is_http
    if chosen == "grpc" and has_path:
        env.warn(f"the path in {to.name} is ignored, since the protocol is grpc")
    elif chosen != "grpc" and to.scheme == "grpc":
        env.warn(f"the protocol {chosen} is ignored, since {to.name} starts with grpc://")
    return chosen == "grpc" or to.scheme == "grpc"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _socket_path(endpoint: env.Setting) -> str | None:
    if not endpoint.value.startswith("unix:"):
        return None
    path = endpoint.value.removeprefix("unix:").removeprefix("//")
    if not (path and path.isprintable()):
        raise endpoint.invalid("unix: and then the path of a socket")
    path = str(Path(path).absolute())  # The worker may change its directory.
    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        raise endpoint.invalid(f"a socket whose whole path has up to {_LONGEST_SOCKET_PATH} bytes")
    return path


def _parse_endpoint(endpoint: env.Setting) -> _Endpoint:
    if socket := _socket_path(endpoint):
        return _Endpoint(endpoint.name, host="localhost", socket=socket)
    if "@" in endpoint.value:
        raise ValueError(f"{endpoint.name} must hold no password: use OTEL_EXPORTER_OTLP_HEADERS")
    invalid = endpoint.invalid("host:port, http://host:port, https://host:port or unix:path")
    text = endpoint.value.removeprefix("dns:///")  # how gRPC spells a plain host:port
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        host, port = (url.hostname or "").encode("idna").decode(), url.port
    except ValueError:
        raise invalid from None
    schemes = ("", "http", "https", "grpc")
    if url.scheme not in schemes or not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
        raise invalid
    return _Endpoint(endpoint.name, url.scheme, host, port, quote(url.path, safe="/%:"))


def _read_tls(
    certificate: env.Setting | None, client: env.Setting | None, key: env.Setting | None
) -> Tls:
    if key and not client:
        env.warn(f"{key.name} is ignored without OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE")
    tls = Tls(
        *(Path(each.value).absolute() if each else None for each in (certificate, client, key))
    )
    if tls != Tls():
        try:
            tls.context()
        except OSError as error:
            given = ", ".join(
                f"{each.name}={each.value}" for each in (certificate, client, key) if each
            )
            # Not ignored, which would trust other authorities. Each connection tries them again.
            env.warn(f"cannot load the PEM files of {given}, so TLS will fail: {error}")
    return tls


def _authorize(headers: Headers, token: str | None) -> tuple[Headers, Path | None]:
    if token is not None:
        return _with_token(headers, _checked_token("token", token)), None
    if "authorization" in dict(headers):  # This signal goes to a receiver with its own tokens.
        return headers, None
    if variable := env.first("TENSORTAP_TOKEN"):
        return _with_token(headers, _checked_token(*variable)), None
    if variable := env.first("TENSORTAP_TOKEN_FILE"):
        file = Path(variable.value).absolute()
        return _with_token(headers, _read_token(file)), file
    return headers, None


def _with_token(headers: Headers, token: str) -> Headers:
    return tuple({**dict(headers), "authorization": f"Bearer {token}"}.items())


def _read_token(file: Path) -> str:
    name = f"TENSORTAP_TOKEN_FILE ({file})"
    try:
        return _checked_token(name, file.read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{name} must be saved as UTF-8") from None


def _checked_token(name: str, token: object) -> str:
    if not (isinstance(token, str) and _TOKEN.fullmatch(token.strip())):
        raise ValueError(f"{name} must be one word of up to 8192 printable ASCII characters")
    return token.strip()


def _read_headers(setting: env.Setting | None) -> Headers:
    headers = []
    for position, (name, value) in enumerate(env.pairs(setting).items(), 1):
        if _HEADER_NAME.fullmatch(name.lower()) and _HEADER_VALUE.fullmatch(value):
            headers.append((name.lower(), value))
        elif setting:
            env.warn(f"{setting.name}: item {position} is ignored, for a character in it")
    return tuple(headers)
