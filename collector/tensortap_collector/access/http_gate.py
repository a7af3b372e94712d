"""The gate before the HTTP routes."""

from urllib.parse import unquote, urlsplit

from google.rpc import status_pb2
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import cookie_parser
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensortap_collector.access import gate as gates
from tensortap_collector.access.browser import BrowserRules
from tensortap_collector.access.gate import (
    SIGN_IN,
    SIGN_OUT,
    STATIC,
    Denial,
    Forbidden,
    Gate,
    Permission,
    Unauthenticated,
    Visit,
)

# What holds no telemetry. Any other path is guarded, so a new route cannot be left open by mistake.
_PUBLIC_PATHS = ("/healthz", "/readyz")
# Where programs come. A session of the console is worth nothing there.
_FOR_PROGRAMS = ("/v1/", "/api/", "/metrics", *_PUBLIC_PATHS)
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


class HttpGate:
    """ASGI middleware. A denied request's body is never read."""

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
            visit = scope.setdefault("state", {})["visit"] = self._visit(scope, headers)
        needed = _permission_for(scope["method"], scope["path"])
        try:
            if needed:
                self._check(needed, scope["method"], headers, visit)
            elif visit:
                self._check_browser(scope["method"], headers)
        except Denial as denial:
            if visit and isinstance(denial, Unauthenticated | Forbidden) and _is_person(headers):
                app = RedirectResponse(visit.sign_in_url(come_back=scope["method"] == "GET"), 303)
            else:
                self._gate.record(denial, transport="http", peer=peer_of(scope))
                app = _answer(denial, needed, headers)
        await app(scope, receive, send if needed is Permission.INGEST else send_with_headers)

    def _visit(self, scope: Scope, headers: Headers) -> Visit:
        cookies = cookie_parser(headers.get("cookie", ""))
        session = self._gate.permission_of(cookies.get(gates.COOKIE, ""))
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
