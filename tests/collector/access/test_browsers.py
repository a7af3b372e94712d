"""Requests with the headers that browsers add, to a collector that has no tokens."""

import pytest

from tests.support.collector import running_collector
from tests.support.otlp_client import spans_request

CONFIG = """
public_url = "https://ops.example.com/tensortap"
allowed_hosts = ["Tap.example.com", "*.gpu.example.com"]
"""
REQUESTS = [
    ("GET", "/api/v1/status"),
    ("GET", "/metrics"),
    ("POST", "/api/v1/settings"),
    ("DELETE", "/api/v1/settings/1"),
    ("OPTIONS", "/api/v1/settings"),
    ("POST", "/v1/traces"),
    ("POST", "/v1/heartbeat"),
    ("OPTIONS", "/v1/traces"),
]


@pytest.fixture(scope="module")
def client():
    with running_collector(config=CONFIG) as collector:
        yield collector.client


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
        {"origin": "http://rebound.example:4318", "host": "rebound.example:4318"},
        {"origin": "null", "host": "rebound.example", "sec-fetch-site": "same-origin"},
    ],
)
def test_another_sites_page_can_neither_read_nor_change_nor_send(client, headers):
    for method, path in REQUESTS:
        answer = client.request(method, path, headers=headers)
        assert answer.status_code == 403, (method, path)
        assert not any(name.startswith("access-control-") for name in answer.headers)


@pytest.mark.parametrize(
    "host", ["rebound.example", "localhost.example", "127.0.0.1.example", "xgpu.example.com", "[x"]
)
def test_reading_under_a_strangers_name_is_denied_but_workers_and_probes_may_use_any(client, host):
    assert client.get("/api/v1/status", headers={"host": host}).status_code == 403
    assert client.get("/readyz", headers={"host": host}).status_code == 200
    headers = {"host": host, "content-type": "application/x-protobuf"}
    body = spans_request("a").SerializeToString()
    assert client.post("/v1/traces", content=body, headers=headers).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "localhost:9", "origin": "http://localhost:9"},
        {"host": "[::1]:4318", "sec-fetch-site": "none"},
        {"host": "collector:4318", "origin": "https://ops.example.com"},
        {"host": "collector.telemetry.svc.cluster.local"},
        {"host": "ops.example.com", "sec-fetch-site": "same-origin"},
        {"host": "tap.example.com."},
        {"host": "a.gpu.example.com"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
    ],
)
def test_own_pages_known_names_and_followed_links_get_through(client, headers):
    assert client.get("/api/v1/status", headers=headers).status_code == 200


def test_another_sites_form_is_not_a_followed_link(client):
    headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    assert client.post("/api/v1/settings", headers=headers).status_code == 403


def test_answers_cannot_be_framed_sniffed_or_cached(client):
    headers = client.get("/api/v1/logs").headers
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")
