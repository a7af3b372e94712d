"""Which token or console session allows what, and the check before gRPC's services.

Sending needs a token once `ingest_token` is set. Everything else needs one once any token is set,
so with only `ingest_token` nobody can read. `insecure` switches no token off.
"""

import enum
import hashlib
import hmac
import ipaddress
import logging
import math
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self
from urllib.parse import unquote

import grpc
from prometheus_client import CollectorRegistry, Counter

from tensortap_collector.settings import ListenerSettings, StartupError

if TYPE_CHECKING:  # A relay has a gate too, and imports no Redis client.
    from tensortap_collector.store.sessions import Sessions

SESSION_COOKIE = "tensortap_session"
SESSION_SECONDS = 7 * 86400


log = logging.getLogger(__name__)

_LOG_SECONDS = 60
_HEALTH = "/grpc.health.v1.Health/"


class Permission(enum.StrEnum):
    """What a token allows."""

    INGEST = "ingest"
    READ = "read"
    ADMIN = "admin"  # includes the other two


class Denial(Exception):
    """Why a request is turned away. It goes to the log, so it quotes nothing of the request."""

    reason: ClassVar[str]  # its label in /metrics
    grpc_code: ClassVar[grpc.StatusCode] = grpc.StatusCode.PERMISSION_DENIED
    http_status: ClassVar[int] = 403


class Unauthenticated(Denial):
    reason = "unauthenticated"
    grpc_code = grpc.StatusCode.UNAUTHENTICATED
    http_status = 401


class Forbidden(Denial):
    reason = "forbidden"


class SessionUnknown(Exception):
    """The store cannot say whether a session has ended."""


class Gate:
    """Checks tokens and sessions for both ports, and counts denials.

    Sending needs a token once `ingest_token` is set, and all else once any token is.
    """

    def __init__(self, settings: ListenerSettings, registry: CollectorRegistry) -> None:
        self.settings = settings
        self.sessions: Sessions | None = None  # set where there is a console
        # Looked up by digest, so that the time of a comparison says nothing about a token.
        self._permissions = {
            _digest(token): permission
            for permission in Permission
            for token in settings.tokens(permission)
        }
        self._configured = set(self._permissions.values())
        self._logged: dict[tuple[str, str], float] = {}
        self._denials = Counter(
            "tensortap_access_denials",
            "Requests that were turned away: unauthenticated, forbidden, origin or host.",
            ["transport", "reason"],
            registry=registry,
        )

    def guards(self, needed: Permission) -> bool:
        return needed in self._configured if needed is Permission.INGEST else bool(self._configured)

    def check(
        self, needed: Permission, authorization: str, *, session: Permission | None = None
    ) -> None:
        """Raise a `Denial` unless this `authorization` header, or the session, is enough."""
        if not self.guards(needed):
            return
        scheme, _, token = authorization.strip().partition(" ")
        bearer = scheme.lower() == "bearer"
        held = self._permissions.get(_digest(token.strip())) if bearer else None
        if {held, session} & {needed, Permission.ADMIN}:
            return
        held = held or session
        if not self._configured & {needed, Permission.ADMIN}:
            raise Forbidden(f"this needs the {needed} token, and the server has no {needed}_token")
        if held:
            raise Forbidden(f"this needs the {needed} token, not the {held} token")
        if bearer:
            raise Unauthenticated(f"the token is not valid; this needs the {needed} token")
        raise Unauthenticated(f"this needs the {needed} token, as `Authorization: Bearer TOKEN`")

    async def sign_in(self, token: str) -> str:
        """A session for the console. Raise a `Denial` unless the token may read."""
        self.check(Permission.READ, f"Bearer {token}")
        session = start_session(_digest(token.strip()))
        if self.sessions and self._signed_for(session):
            await self.sessions.open(session)
        return session

    async def sign_out(self, session: str) -> None:
        """End every copy of the session, on every collector."""
        if self.sessions and session:
            await self.sessions.end(session)

    async def permission_of(self, session: str) -> Permission | None:
        """Raises `SessionUnknown`."""
        if not (self.sessions and (permission := self._signed_for(session))):
            return None
        if (is_open := await self.sessions.is_open(session)) is None:
            raise SessionUnknown
        return permission if is_open else None

    def _signed_for(self, session: str) -> Permission | None:
        for digest, permission in self._permissions.items():
            if permission is not Permission.INGEST and is_valid_session(session, digest):
                return permission
        return None

    def record(self, denial: Denial, *, transport: str, peer: str) -> None:
        self._denials.labels(transport, denial.reason).inc()
        key = (transport, denial.reason)
        if time.monotonic() - self._logged.get(key, -math.inf) > _LOG_SECONDS:
            self._logged[key] = time.monotonic()
            log.warning("Denied a request from %s over %s: %s", peer, transport, denial)

    def check_exposure(self, *listeners: socket.socket, ingests: bool = True) -> None:
        """Raise `StartupError` if other machines would get in unchecked, without `insecure`."""
        exposed = [each.getsockname()[0] for each in listeners if not _is_local(each)]
        if not exposed:
            return
        needed = Permission.INGEST if ingests else Permission.READ
        if self.guards(needed):
            if not self.settings.tls_cert_file:
                log.warning("Tokens cross the network unencrypted; set tls_cert_file for TLS")
        elif self.settings.insecure:
            allowed = "send data" if self._configured else "use it"
            log.warning("Listening on %s: anyone who can connect may %s", exposed[0], allowed)
        else:
            raise StartupError(
                f"Other machines can reach {exposed[0]}, so it needs tokens: set at least "
                f"TENSORTAP_{needed.upper()}_TOKEN. On a network that you trust, pass --insecure."
            )


def start_session(key: bytes) -> str:
    """A console session: an expiry and an id, signed. Not the token: a cookie goes to every port.

    Any collector with the same token can check it, and removing the token ends it.
    """
    return _signed(key, f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(16)}")


def is_valid_session(session: str, key: bytes) -> bool:
    claim = session.rpartition(".")[0]
    genuine = session.isascii() and hmac.compare_digest(session, _signed(key, claim))
    return genuine and time.time() < int(claim.partition(".")[0])


def _signed(key: bytes, claim: str) -> str:
    return f"{claim}.{hmac.new(key, f'console {claim}'.encode(), 'sha256').hexdigest()}"


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _is_local(listener: socket.socket) -> bool:
    """By the address that was bound, since a name may resolve to anything."""
    if listener.family == socket.AF_UNIX:
        return True
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class GrpcGate(grpc.aio.ServerInterceptor):
    """Requires the ingest token of all calls but health checks, before their bodies are read."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    @classmethod
    def if_needed(cls, gate: Gate) -> list[Self]:
        """An interceptor costs each call something, even if it lets all pass."""
        return [cls(gate)] if gate.guards(Permission.INGEST) else []

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if not handler_call_details.method.startswith(_HEALTH):
            metadata = dict(handler_call_details.invocation_metadata)
            try:
                self._gate.check(Permission.INGEST, str(metadata.get("authorization", "")))
            except Denial as denial:
                return self._denying(denial)
        return await continuation(handler_call_details)

    def _denying(self, denial: Denial) -> "grpc.RpcMethodHandler[bytes, bytes]":
        async def deny(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> NoReturn:
            self._gate.record(denial, transport="grpc", peer=unquote(context.peer()))
            await context.abort(denial.grpc_code, str(denial))

        return grpc.stream_unary_rpc_method_handler(deny)
