"""The console with tokens, and under a path prefix."""

import contextlib
import http.client
import http.server
import threading
import time

import httpx
import pytest
from playwright.sync_api import expect

from tensortap_collector.access import tokens
from tests.support.batches import error
from tests.support.collector import running_collector
from tests.support.redis_server import RedisServer

TOKENS = {f"TENSORTAP_{name.upper()}_TOKEN": name for name in ("ingest", "read", "admin")}


@contextlib.contextmanager
def proxy_that_removes(prefix, collector):
    class Forwarder(http.server.BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{prefix}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with contextlib.closing(http.client.HTTPConnection(collector.http)) as behind:
                behind.request(self.command, self.path.removeprefix(prefix), body, self.headers)
                answer = behind.getresponse()
                self.send_response_only(answer.status)
                for header in answer.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer.read())

        do_GET = do_POST = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def client_of(collector, token=None):
    client = httpx.Client(base_url=collector.url, trust_env=False, verify=False)
    if token:
        assert client.post("/sign-in", data={"token": token}).status_code == 303
    return contextlib.closing(client)


def test_a_link_under_the_public_urls_prefix_leads_through_sign_in_to_its_issue(page, send):
    config = 'public_url = "https://ops.example/tools/tap"'
    with running_collector(config=config, env=TOKENS, token="admin") as collector:
        send(error("the cache is cold", at=time.time_ns()), to=collector)
        (issue,) = collector.api("issues")["issues"]
        link = f"{collector.url}/tools/tap/issues/{issue['id']}?trend=24h"
        page.goto(link)
        assert "cache" not in page.content()
        sign_in(page, "ingest")
        expect(page.get_by_role("alert")).to_contain_text("not the ingest token")
        sign_in(page, " read ")
        assert page.url == link

        page.get_by_role("link", name="Sign in as admin to resolve").click()
        sign_in(page, "admin")
        page.get_by_role("button", name="Resolve").click()
        expect(page.get_by_role("button", name="Reopen")).to_be_visible()
        assert page.url == link
        assert (
            collector.client.get("/tools/tap/api/v1/issues").json()["issues"][0]["status"]
            == "resolved"
        )

        page.context.clear_cookies()
        page.get_by_role("button", name="Reopen").click()
        expect(page.locator("#unchanged")).to_contain_text("The issue was not changed")
        sign_in(page, "admin")
        expect(page.get_by_role("alert")).to_contain_text("This issue is resolved")
        page.get_by_role("button", name="Reopen").click()
        expect(page.get_by_role("button", name="Mute")).to_be_visible()
        expect(page.locator("#unchanged")).to_have_count(0)

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.context.cookies() == []


def test_a_prefix_that_a_proxy_removes_needs_no_setting(page, empty_collector):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with proxy_that_removes("/a/b", empty_collector) as root:
        page.goto(f"{root}/issues/0123456789abcdef")
        sign_in(page, "read")
        expect(page.locator("body")).to_have_css("margin", "0px")
        page.get_by_role("link", name="Back to the issues").click()
        expect(page.get_by_text("Nothing has arrived yet")).to_be_visible()
        page.wait_for_load_state()
    assert all(url.startswith(f"{root}/") for url in asked)
    (cookie,) = page.context.cookies()
    assert (cookie["path"], cookie["httpOnly"], cookie["sameSite"]) == ("/a/b", True, "Lax")
    assert "read" not in cookie["value"]


def test_a_session_opens_only_the_console_and_only_as_far_as_its_token(empty_collector):
    change = {"url": "/issues/0123456789abcdef/status", "data": {"status": "muted"}}
    with client_of(empty_collector) as stranger:
        assert stranger.get("/").status_code == 401
        assert stranger.post("/sign-in", data={"token": "guess"}).status_code == 401
        assert not stranger.cookies
    with client_of(empty_collector, "read") as reader:
        assert reader.get("/").status_code == 200
        assert reader.post(**change).status_code == 403
    with client_of(empty_collector, "admin") as admin:
        assert admin.post(**change).status_code == 404
        assert admin.post(**change, headers={"sec-fetch-site": "same-site"}).status_code == 403
        assert admin.get("/api/v1/issues").status_code == 401
        assert admin.get("/metrics").status_code == 401
        assert admin.post("/v1/logs").status_code == 401


def test_signing_out_ends_a_copied_cookie_on_every_collector_and_no_other_session():
    with (
        RedisServer() as redis,
        running_collector(redis=redis.url, env=TOKENS) as first,
        running_collector(redis=redis.url, env=TOKENS) as second,
        client_of(first, "read") as owner,
        client_of(first, "read") as colleague,
        client_of(second) as copy,
    ):
        earlier = {"cookie": f"{tokens.SESSION_COOKIE}={owner.cookies[tokens.SESSION_COOKIE]}"}
        assert copy.get("/", headers=earlier).status_code == 200
        owner.post("/sign-in", data={"token": "admin"})
        later = {"cookie": f"{tokens.SESSION_COOKIE}={owner.cookies[tokens.SESSION_COOKIE]}"}
        assert copy.get("/", headers=earlier).status_code == 401
        assert copy.get("/", headers=later).status_code == 200
        assert owner.post("/sign-out").status_code == 303
        assert copy.get("/", headers=later).status_code == 401
        assert owner.get("/", headers=later).status_code == 401
        assert colleague.get("/").status_code == 200


@pytest.mark.parametrize("place", ["//other.example", "https://other.example", "../..", "\\\\x"])
def test_signing_in_never_leads_out_of_the_console(empty_collector, place):
    with client_of(empty_collector) as client:
        answer = client.post("/sign-in", params={"next": place}, data={"token": "read"})
    assert answer.headers["location"] == "./"


def test_a_session_that_began_over_https_stays_there(empty_collector):
    browser = {"origin": "https://ops.example", "sec-fetch-site": "same-origin"}
    with client_of(empty_collector) as client:
        answer = client.post("/sign-in", data={"token": "read"}, headers=browser)
    assert "; Secure" in answer.headers["set-cookie"]


def test_a_session_ends_with_its_time_or_its_token_and_cannot_be_extended(monkeypatch):
    session = tokens.start_session(b"key")
    assert tokens.is_valid_session(session, b"key")
    assert not tokens.is_valid_session(session, b"another key")
    for altered in (f"9{session}", "", ".", "é.é"):
        assert not tokens.is_valid_session(altered, b"key")
    monkeypatch.setattr(tokens, "SESSION_SECONDS", -1)
    assert not tokens.is_valid_session(tokens.start_session(b"key"), b"key")
