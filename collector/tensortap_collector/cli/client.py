"""The commands' client of the collector's JSON API."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

import httpx

from tensortap_collector.cli.credentials import given_credentials
from tensortap_collector.cli.failure import Exit, fail

Document = dict[str, Any]

_LARGEST_PAGE = 1000
_ATTEMPTS = 5
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_STATUSES = {400: Exit.USAGE, 404: Exit.NOT_FOUND, 503: Exit.UNREACHABLE}


class Api:
    """A client of one collector. Any failure ends the command, with a message and a status."""

    def __init__(self, url: str, *, timeout: float = 60, denial: str | None = None) -> None:
        """`denial` says which token the command needs, if that is more than a request does."""
        self._denial = denial
        socket = url.removeprefix("unix:") if url.startswith("unix:") else None
        url = "http://localhost" if socket else url
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
            base.host.encode("idna")  # as the resolver will
        except (httpx.InvalidURL, UnicodeError):
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65535:
            fail("--url (or TENSORTAP_URL) must look like http://HOST:PORT", Exit.USAGE)
        # A password with an unencoded / or # would otherwise be shown as the port or the path.
        if "@" in f"{base.raw_path.decode()}{base.fragment}":
            fail("percent-encode the special characters of the password in --url", Exit.USAGE)
        shown = base.copy_with(userinfo=b"", query=None)
        self._shown_url = f"unix:{socket}" if socket else str(shown)
        self._uses_tls = base.scheme == "https"
        given = given_credentials.get()
        if given.tls and not self._uses_tls:
            fail("certificates need a --url that starts with https://", Exit.USAGE)
        try:
            self._client = httpx.Client(
                base_url=base,
                timeout=httpx.Timeout(timeout, connect=min(timeout, 5)),
                headers={"authorization": f"Bearer {given.token}"} if given.token else {},
                verify=given.tls or self._uses_tls,  # Loading the authorities takes 50 ms.
                transport=httpx.HTTPTransport(uds=socket, verify=False) if socket else None,
                trust_env=base.host not in _LOOPBACK,  # A proxy's loopback is not ours.
            )
        except (ImportError, ValueError, httpx.InvalidURL):  # Its message may quote a password.
            fail(
                "HTTP_PROXY, HTTPS_PROXY and ALL_PROXY must be http:// or https:// URLs", Exit.USAGE
            )
        except OSError as error:
            fail(f"cannot load SSL_CERT_FILE or SSL_CERT_DIR: {error.strerror}", Exit.USAGE)

    @property
    def shown_url(self) -> str:
        """Without a password."""
        return self._shown_url

    def get(self, *path: str, **filters: str | int | None) -> Document:
        params = {
            name: str(value).encode(errors="replace").decode()  # An argument may not be UTF-8.
            for name, value in filters.items()
            if value is not None
        }
        expected = {path[0], "id", "stored", "resourceSpans", "sentence"}
        return self._ask("GET", _route(path), expected, params=params)

    def request(self, request_id: str) -> Document:
        """Unlike other ids, a request's may be any text."""
        if not request_id:
            fail("a request id must not be empty", Exit.USAGE)
        # Dots too, or an id such as ".." would be read as a step up in the path.
        quoted = quote(request_id, safe="", errors="replace").replace(".", "%2E")
        return self._ask("GET", f"requests/{quoted}", {"id"})

    def post(self, *path: str, body: Document) -> Document:
        """The answer must have an `id`, or a field named like the path's first part."""
        return self._ask("POST", _route(path), {path[0], "id"}, json=body)

    def delete(self, *path: str) -> Document:
        return self._ask("DELETE", _route(path), {path[0], "id"})

    def why_not_ready(self) -> str | None:
        """Why the collector could not keep a batch now. Asking needs no token."""
        try:
            response = self._client.get("readyz")
        except httpx.RequestError as error:
            fail(self._explain(error), Exit.UNREACHABLE)
        if response.status_code not in (200, 503):
            fail(self._not_a_collector(response), Exit.UNREACHABLE)
        return None if response.is_success else response.text.strip()[:300]

    def _not_a_collector(self, response: httpx.Response) -> str:
        return f"{self._shown_url} did not answer like a collector (HTTP {response.status_code})"

    def _ask(self, method: str, route: str, expected: set[str], **details: Any) -> Document:
        try:
            response = self._client.request(method, f"api/v1/{route}", **details)
        except httpx.RequestError as error:
            fail(self._explain(error), Exit.UNREACHABLE)
        except httpx.InvalidURL:
            fail("an id or a filter is too long", Exit.USAGE)
        _fail_if_denied(response, self._denial)
        document = _parse(response)
        if response.is_error and "error" in document:
            fail(str(document["error"]), _STATUSES.get(response.status_code, Exit.FAILED))
        if not response.is_success or not document.keys() & expected:
            fail(self._not_a_collector(response), Exit.UNREACHABLE)
        return document

    def _explain(self, error: httpx.RequestError) -> str:
        url = self._shown_url
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return f"cannot trust {url} ({error}). Give its authority with --ca-file."
        if "WRONG_VERSION_NUMBER" in str(error):
            return f"{url} does not speak TLS. Try http://."
        if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError | httpx.WriteError):
            needs = "a client certificate (--cert-file)" if self._uses_tls else "https://"
            return f"no HTTP answer from {url}. Is that the HTTP port? Does it need {needs}?"
        return (
            f"cannot reach a collector at {url} ({error}). "
            "Start one with `tensortap collector`, or set --url."
        )

    def collect(
        self,
        name: str,
        keep: Callable[[Document], bool] | None = None,
        /,
        *,
        limit: int,
        **filters: str | None,
    ) -> Document:
        """Up to `limit` items of a list, from as many pages as it takes, as one page.

        `keep` is for a filter that the API lacks.
        """
        items: list[Document] = []
        cursor = None
        while True:
            size = min(limit - len(items), _LARGEST_PAGE)
            page = self.get(name, limit=size, cursor=cursor, **filters)
            items += filter(keep, page[name])
            cursor = page["next_cursor"]
            if cursor is None or len(items) >= limit:
                return {**page, name: items}

    def trace(self, trace_id: str) -> Iterator[Document]:
        """Its `resourceSpans`, from as many pages as it takes."""
        page = self.get("traces", trace_id)
        yield from page["resourceSpans"]
        while cursor := page.get("next_cursor"):
            page = self.get("traces", trace_id, cursor=cursor)
            yield from page["resourceSpans"]

    def span_ids(self, trace_id: str) -> set[str]:
        """Those of a trace's spans that are stored, which may be none."""
        found: set[str] = set()
        cursor: str | None = ""
        while cursor is not None:
            page = _parse(self._insist("GET", f"api/v1/traces/{trace_id}?cursor={cursor}"))
            cursor = page.get("next_cursor")
            for group in page.get("resourceSpans", ()):
                found.update(s["spanId"] for scope in group["scopeSpans"] for s in scope["spans"])
        return found

    def send(self, signal: str, request: bytes) -> bytes:
        """Post a serialised OTLP request, and return the serialised response."""
        headers = {"content-type": "application/x-protobuf"}
        return self._insist("POST", f"v1/{signal}", content=request, headers=headers).content

    def _insist(self, method: str, path: str, **details: Any) -> httpx.Response:
        """A request of an import, which is worth repeating while the collector is busy."""
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt / 2)
            try:
                response = self._client.request(method, path, **details)
            except httpx.RequestError as error:
                reason = str(error)
                continue
            _fail_if_denied(response, self._denial)
            if response.is_success or (method, response.status_code) == ("GET", 404):
                return response
            reason = f"HTTP {response.status_code} {response.reason_phrase}"
            if response.status_code not in (429, 502, 503, 504):
                fail(f"{self._shown_url} refused the import ({reason})")
        fail(
            f"{self._shown_url} stopped taking the import ({reason}). Run it again to finish.",
            Exit.UNREACHABLE,
        )


def _fail_if_denied(response: httpx.Response, denial: str | None) -> None:
    if response.status_code not in (401, 403):
        return
    # An OTLP route answers in protobuf, and so gives no reason here.
    reason = str(_parse(response).get("error", denial or f"HTTP {response.status_code}"))
    if denial:
        reason = re.sub(r"this needs the \w+ token", denial, reason)
    if response.status_code == 401:
        reason = f"{reason.partition(', as `')[0]}. Set TENSORTAP_TOKEN or --token-file."
    fail(f"denied: {reason}", Exit.DENIED)


def _route(path: tuple[str, ...]) -> str:
    for part in path:
        if not re.fullmatch("[0-9A-Za-z]+", part):
            fail(f"'{part}' is not an id; ids are hex digits", Exit.USAGE)
    return "/".join(path)


def _parse(response: httpx.Response) -> Document:
    try:
        document = response.json()
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
