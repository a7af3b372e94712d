"""The checks before the HTTP routes: tokens, sessions, and the rules for browsers.

A page that an operator has open can send requests to loopback and to the operator's network. So
requests from another origin are refused, which also keeps out OpenTelemetry's browser SDK. Where no
token is needed, so is an unknown `Host`, which a page could get by pointing its own domain here.
"""

import ipaddress
import socket
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote, urlencode, urlsplit

from google.rpc import status_pb2
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import cookie_parser
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensortap_collector.access.tokens import (
    SESSION_COOKIE,
    Denial,
    Forbidden,
    Gate,
    Permission,
    SessionUnknown,
    Unauthenticated,
)
from tensortap_collector.settings import ListenerSettings

SIGN_IN, SIGN_OUT, STATIC = "/sign-in", "/sign-out", "/static/"

# What holds no telemetry. Any other path is guarded, so a new route cannot be left open by mistake.
_PUBLIC_PATHS = ("/healthz", "/readyz")
# Where programs come. A session of the console is worth nothing there.
_FOR_PROGRAMS = ("/v1/", "/api/", "/metrics", *_PUBLIC_PATHS)
_NO_STORE = "The store is unavailable, so your session cannot be checked or ended. Try again."
_PROTOBUF = "application/x-protobuf"

# For a route that does not set its own. There is no Access-Control-* header, on purpose.
_RESPONSE_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


# Nobody can register a name under these in the public DNS.
_PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")


class ForeignOrigin(Denial):
    reason = "origin"


class UnknownHost(Denial):
    reason = "host"


class BrowserRules:
    """Keeps out web pages that the operator has open, which can reach loopback too."""

    def __init__(self, settings: ListenerSettings) -> None:
        public = urlsplit((settings.public_url or "").lower())
        self._public_origin = f"{public.scheme}://{public.netloc}"
        listening = settings.http.rpartition(":")[0].lower()
        self._names = {socket.gethostname().lower(), listening, public.hostname}
        self._names.update(settings.allowed_hosts)
        wildcards = [name[1:] for name in settings.allowed_hosts if name.startswith("*.")]
        self._suffixes = (*_PRIVATE_SUFFIXES, *wildcards)

    def check_origin(self, method: str, headers: Headers) -> None:
        """Deny what another site's page asked for. No page can forge these headers."""
        site, origin = headers.get("sec-fetch-site"), headers.get("origin", "").lower()
        if site:
            follows_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
            own = site in ("same-origin", "none") or follows_link
        else:  # Browsers send the header above only to HTTPS and loopback.
            host = headers.get("host", "").lower()
            own = origin in ("", f"http://{host}", f"https://{host}", self._public_origin)
        if not own:
            raise ForeignOrigin("requests from other sites' pages are not accepted")

    def check_host(self, headers: Headers) -> None:
        """Deny a name that a stranger may have pointed here, to make their page look like ours."""
        try:
            name = (urlsplit(f"//{headers.get('host', '')}").hostname or "").removesuffix(".")
        except ValueError:
            raise UnknownHost("the Host header is not a host name") from None
        private = "." not in name or name.endswith(self._suffixes) or _is_address(name)
        if not private and name not in self._names:
            raise UnknownHost("this host name is not known; add it to allowed_hosts, or set tokens")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


@dataclass(frozen=True, slots=True, kw_only=True)
class Visit:
    """A request for a console page: where it is, and what its visitor may do."""

    root: str  # the way from this page to the console's first, with a final slash
    here: str  # the way from there to this page, with its query
    session: Permission | None  # what the visitor has signed in for
    may_change: bool

    @classmethod
    def of(cls, scope: Scope, *, prefix: str, session: Permission | None, may_change: bool) -> Self:
        # Relative links work under whatever prefix a proxy has removed.
        depth = scope["raw_path"].count(b"/") - 1
        query = scope["query_string"].decode("latin-1")
        return cls(
            root=f"{prefix}/" if prefix else "../" * depth or "./",
            here=quote(scope["path"][1:]) + (f"?{query}" if query else ""),
            session=session,
            may_change=may_change,
        )

    def sign_in_url(self) -> str:
        query = f"?{urlencode({'next': self.here})}" if self.here else ""
        return f"{self.root}{SIGN_IN[1:]}{query}"


class HttpGate:
    """ASGI middleware that checks each request before its body is read."""

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app = app
        self._gate = gate
        self._browsers = BrowserRules(gate.settings)
        self._prefix = urlsplit(gate.settings.public_url or "").path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = MutableHeaders(scope=message)
                for name, value in _RESPONSE_HEADERS.items():
                    given.setdefault(name, value)
            await send(message)

        if self._prefix and f"{scope['path']}/".startswith(f"{unquote(self._prefix)}/"):
            scope["path"] = scope["path"].removeprefix(unquote(self._prefix)) or "/"
        app, headers, visit = self._app, Headers(scope=scope), None
        if not scope["path"].startswith(_FOR_PROGRAMS):
            try:
                session = await self._session(scope, headers)
            except SessionUnknown:
                await PlainTextResponse(_NO_STORE, 503)(scope, receive, send_with_headers)
                return
            visit = scope.setdefault("state", {})["visit"] = self._visit(scope, headers, session)
        needed = _permission_for(scope["method"], scope["path"])
        try:
            if needed:
                self._check(needed, scope["method"], headers, visit)
            elif visit:
                self._check_browser(scope["method"], headers)
        except Denial as denial:
            if visit and isinstance(denial, Unauthenticated | Forbidden) and _is_person(headers):
                app = RedirectResponse(visit.sign_in_url(), 303)
            else:
                self._gate.record(denial, transport="http", peer=peer_of(scope))
                app = _answer(denial, needed, headers)
        await app(scope, receive, send if needed is Permission.INGEST else send_with_headers)

    async def _session(self, scope: Scope, headers: Headers) -> Permission | None:
        if scope["path"].startswith(STATIC):
            return None
        cookies = cookie_parser(headers.get("cookie", ""))
        return await self._gate.permission_of(cookies.get(SESSION_COOKIE, ""))

    def _visit(self, scope: Scope, headers: Headers, session: Permission | None) -> Visit:
        try:
            self._gate.check(Permission.ADMIN, headers.get("authorization", ""), session=session)
        except Denial:
            return Visit.of(scope, prefix=self._prefix, session=session, may_change=False)
        return Visit.of(scope, prefix=self._prefix, session=session, may_change=True)

    def _check_browser(self, method: str, headers: Headers) -> None:
        self._browsers.check_origin(method, headers)
        if not self._gate.guards(Permission.READ):
            self._browsers.check_host(headers)

    def _check(
        self, needed: Permission, method: str, headers: Headers, visit: Visit | None
    ) -> None:
        self._browsers.check_origin(method, headers)
        if self._gate.guards(needed):
            session = visit.session if visit else None
            self._gate.check(needed, headers.get("authorization", ""), session=session)
        # A page's POST always names its origin, so workers may use whatever name they like.
        elif needed is not Permission.INGEST or "origin" in headers:
            self._browsers.check_host(headers)


def peer_of(scope: Scope) -> str:
    return str(scope["client"][0]) if scope.get("client") else "a Unix socket"


def _is_person(headers: Headers) -> bool:
    return "text/html" in headers.get("accept", "") and "authorization" not in headers


def _permission_for(method: str, path: str) -> Permission | None:
    if path in (*_PUBLIC_PATHS, SIGN_IN, SIGN_OUT) or path.startswith(STATIC):
        return None
    if method in ("GET", "HEAD"):
        return Permission.READ
    return Permission.INGEST if path.startswith("/v1/") else Permission.ADMIN


def _answer(denial: Denial, needed: Permission | None, headers: Headers) -> Response:
    """In the form that the route's own errors have."""
    status, code = denial.http_status, denial.grpc_code.value[0]
    challenge = {"www-authenticate": "Bearer"} if isinstance(denial, Unauthenticated) else {}
    if needed is not Permission.INGEST:
        return JSONResponse({"error": str(denial)}, status, challenge)
    if headers.get("content-type", "").lower().startswith("application/json"):
        return JSONResponse({"code": code, "message": str(denial)}, status, challenge)
    body = status_pb2.Status(code=code, message=str(denial)).SerializeToString()
    return Response(body, status, challenge, _PROTOBUF)
