"""What every page has: errors, themes, keys, and files of its own."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.batches import log
from tests.support.heartbeats import beat, heartbeat


def test_an_empty_console_says_how_to_send_data(empty_collector):
    page = empty_collector.client.get("/").text
    assert f'endpoint="http://{empty_collector.grpc}"' in page
    assert f"OTLP/gRPC</dt><dd><code>http://{empty_collector.grpc}<" in page
    assert f"OTLP/HTTP</dt><dd><code>{empty_collector.url}<" in page
    assert "TENSORTAP_TOKEN" in page


@pytest.mark.parametrize("path", ["/", "/requests", "/tensors", "/fleet", "/compare"])
def test_a_page_ignores_what_a_mail_program_adds_to_its_link(collector, path):
    page = collector.client.get(f"{path}?utm_source=mail&utm_source=chat&fbclid=7")
    assert page.status_code == 200
    assert "was ignored" not in page.text


def test_a_misspelt_filter_is_pointed_out_on_a_page_and_refused_by_the_api(collector):
    assert "Did you mean <code>service</code>" in collector.client.get("/?servise=llm").text
    assert collector.client.get("/api/v1/issues?utm_source=mail").status_code == 400


def test_the_service_filter_offers_all_services_and_is_true_after_back(page, collector, send):
    odd = 'Only "batches", '
    send(log("up"), service=odd)
    beat(collector, heartbeat("w", service="only-heartbeats"))
    page.goto("/requests?service=llm")
    chosen = page.get_by_label("Service")
    offered = chosen.evaluate("list => [...list.options].map(one => one.value)")
    assert {"llm", odd, "only-heartbeats"} <= set(offered)
    with page.expect_navigation():
        chosen.select_option("only-heartbeats")
    page.go_back()
    expect(chosen).to_have_value("llm")


@pytest.mark.parametrize(
    ("path", "status", "reason"),
    [
        ("/issues/0123456789abcdef", 404, "it may have expired"),
        ("/?since=soon", 400, "since must be an age"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(collector, path, status, reason):
    page = collector.client.get(path)
    assert page.status_code == status
    assert page.headers["content-type"].startswith("text/html")
    assert reason in page.text


def test_a_page_may_load_only_the_collectors_files_which_browsers_may_keep(collector):
    page = collector.client.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert page.headers["cache-control"] == "no-store"
    for link in re.findall(r'<(?:link|script|img) [^>]*(?:href|src)="([^"]+)"', page.text):
        file = collector.client.get(link.removeprefix(".")).raise_for_status()
        assert "immutable" in file.headers["cache-control"]
    assert collector.client.get("/static/pages.py").status_code == 404


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    light, dark = "rgb(246, 247, 249)", "rgb(14, 17, 23)"
    page.goto("/")
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Light theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_keyboard_is_enough_to_find_and_open_an_issue(page):
    page.goto("/?service=llm")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to content")).to_be_focused()
    page.keyboard.type("/cuda")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    _, second = page.locator("a.row-link").all_inner_texts()
    page.keyboard.type("jjkj")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(second)


def test_the_issues_fit_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/?service=llm")
    assert page.locator("html").evaluate("page => page.scrollWidth") == 390
    with page.expect_navigation():
        page.get_by_role("link", name="NaN in").click()
    assert page.locator("html").evaluate("page => page.scrollWidth") == 390
