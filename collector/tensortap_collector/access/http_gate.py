"""The gate before the HTTP routes."""

from google.rpc import status_pb2
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensortap_collector.access.browsers import BrowserRules
from tensortap_collector.access.gate import Denial, Gate, Permission, Unauthenticated

# What holds no telemetry. Any other path is guarded, so a new route cannot be left open by mistake.
_PUBLIC_PATHS = ("/healthz", "/readyz")
_PROTOBUF = "application/x-protobuf"

# For a route that does not set its own. There is no Access-Control-* header, on purpose.
_RESPONSE_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'self'; base-uri 'self'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class HttpGate:
    """ASGI middleware. A denied request's body is never read."""

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app = app
        self._gate = gate
        self._browsers = BrowserRules(gate.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = MutableHeaders(scope=message)
                for name, value in _RESPONSE_HEADERS.items():
                    given.setdefault(name, value)
            await send(message)

        app, headers = self._app, Headers(scope=scope)
        needed = _permission_for(scope["method"], scope["path"])
        try:
            if needed:
                self._check(needed, scope["method"], headers)
        except Denial as denial:
            peer = scope["client"][0] if scope.get("client") else "a Unix socket"
            self._gate.record(denial, transport="http", peer=peer)
            app = _answer(denial, needed, headers)
        await app(scope, receive, send if needed is Permission.INGEST else send_with_headers)

    def _check(self, needed: Permission, method: str, headers: Headers) -> None:
        self._browsers.check_origin(method, headers)
        if self._gate.guards(needed):
            self._gate.check(needed, headers.get("authorization", ""))
        # A page's POST always names its origin, so workers may use whatever name they like.
        elif needed is not Permission.INGEST or "origin" in headers:
            self._browsers.check_host(headers)


def _permission_for(method: str, path: str) -> Permission | None:
    if path in _PUBLIC_PATHS:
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
