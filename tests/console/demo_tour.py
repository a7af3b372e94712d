"""Follows the demo's NaN through the console, for the test that has a demo running."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


def follow_the_nan(url, *, layer, request, worker):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        page = browser.new_page()
        page.goto(url)
        with page.expect_navigation():
            page.get_by_role("link", name=f"NaN in {layer}").click()
        issue = f"{page.url}?request={request}"  # The demo goes on, so the latest is another.
        expect(page.locator("#layers tr.bad")).to_contain_text(layer)
        for answer, name in (("#layer", layer), ("#request", request), ("#worker", worker)):
            page.goto(issue)
            with page.expect_navigation() as arrival:
                page.locator(answer).get_by_role("link", name=name).click()
            assert arrival.value.status == 200
            expect(page.locator("main")).to_contain_text(name)
        page.goto(f"{url}/fleet")
        expect(page.locator("#workers .replica")).to_have_count(3)
        expect(page.locator("#workers .replica:has(.badge.warn, .badge.bad)")).to_have_count(3)
        expect(page.locator("#workers .badge.good")).to_have_count(0)
