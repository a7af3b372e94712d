"""The list of issues on a busy fleet: its order, figures, filters and pages."""

import json
import time

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto import attributes as names
from tests.support.batches import error
from tests.support.busy_fleet import STORM_A_MINUTE


def ids(page):
    page.wait_for_load_state()
    links = page.locator("a.row-link").evaluate_all("links => links.map(one => one.pathname)")
    return [link.rpartition("/")[2] for link in links]


def figure(row, column):
    return float(row.locator("td").nth(column).inner_text().replace(",", ""))


def test_the_worst_come_first_in_the_console_and_on_the_command_line(busy_page, busy):
    page, planted = busy_page, busy.planted
    page.goto("/")
    worst = ids(page)
    assert set(worst[:2]) == {planted["stuck"].id, planted["slow"].id}
    assert worst[2] == planted["storm"].id
    expect(page.locator(".issues .badge", has_text="ongoing")).to_have_count(2)
    storm = page.get_by_role("row").filter(has_text=planted["storm"].title)
    # Wide, since on a loaded machine the fleet may be late with its last minute.
    assert figure(storm, 0) == pytest.approx(STORM_A_MINUTE, rel=0.4)
    assert figure(storm, 2) >= 19 * STORM_A_MINUTE

    with page.expect_navigation():
        page.get_by_label("Sort by").select_option("rate")
    assert ids(page)[0] == planted["storm"].id

    def cli(*arguments):
        return CliRunner().invoke(app, ["issues", *arguments, "--url", busy.url])

    listed = json.loads(cli("--sort", "worst", "--limit", "3", "--json").stdout)["issues"]
    assert [issue["id"] for issue in listed] == worst[:3]
    shown = cli("--sort", "rate", "--period", "24h", "--limit", "1", "--service", "llm")
    assert all(word in shown.stdout for word in ("PER MIN", "IN 24H", planted["storm"].id))
    assert shown.stderr.startswith("1 of ")
    assert cli("--sort", "loudest").exit_code == 2


def test_the_pages_have_every_issue_once_while_they_recur(busy_page, busy):
    page, everything = busy_page, busy.api("issues", status="open,regressed", limit=1000)
    total, seen = everything["total"], []
    page.goto("/?sort=recent")
    expect(page.get_by_role("link", name=f"Unresolved {total}")).to_be_visible()
    while True:
        expect(page.locator("#range")).to_contain_text(f"{len(seen) + 1} to ")
        seen += ids(page)
        if not page.get_by_role("link", name="Next page").count():
            break
        busy.fleet.tick(beats=0, requests=0)  # which brings an issue of a later page to the top
        page.get_by_role("link", name="Next page").click()
    assert sorted(seen) == sorted(issue["id"] for issue in everything["issues"])
    expect(page.locator("#range")).to_contain_text(f" to {total} of {total} issues")


def test_every_service_is_offered_and_back_shows_the_filters_that_apply(busy_page):
    page = busy_page
    page.goto("/?kind=stuck")
    assert {"embed", "llm", "llm-large", "rerank"} <= set(
        page.get_by_label("Service").locator("option").all_inner_texts()
    )
    page.get_by_label("Search", exact=True).fill("cache")
    with page.expect_navigation():
        page.get_by_label("Kind").select_option("error")
    page.go_back()
    expect(page.get_by_label("Kind")).to_have_value("stuck")
    expect(page.get_by_label("Search", exact=True)).to_have_value("")


def test_an_emptied_last_page_says_what_is_left(page, send):
    now = time.time_ns()
    failures = (error("x", at=now + n, attributes={names.FINGERPRINT: f"{n}"}) for n in range(51))
    send(*failures, service="emptied")
    page.goto("/?service=emptied")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#range")).to_have_text("51 to 51 of 51 issues")
    page.get_by_role("button", name="Resolve x").click()
    expect(page.locator(".nothing")).to_contain_text("The list still has 50 issues")
    page.get_by_role("link", name="first page").click()
    expect(page.locator("a.row-link")).to_have_count(50)


def test_a_page_that_is_no_longer_kept_gives_way_to_the_first(collector):
    of_workers = collector.api("workers", limit=1)["next_cursor"]
    answer = collector.client.get("/", params={"cursor": of_workers}).raise_for_status()
    assert "so this is the first" in answer.text
