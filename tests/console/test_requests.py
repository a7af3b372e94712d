import time

from playwright.sync_api import expect
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto import attributes as names
from tensortap_proto.request_records import FAILED, Usage
from tests.support.batches import SECOND, error, log, request_row, request_summary, trace_id

ODD_ID = "<img src=x onerror=alert(1)> a/b?c#é"


def test_a_request_is_reached_from_the_list_and_leads_to_its_issue(page, send):
    now, origin = time.time_ns(), {"service": "answered", "worker": "gpu-3:77"}
    usage = Usage.of(0.02, 0.31, 412, 96, "stop")
    rows = (
        request_row(ODD_ID, now - 3 * SECOND, now, sizes=[4, 8], trace=901, usage=usage),
        request_row("answered-2", now - SECOND, now, sizes=[8], model="gpt2"),
    )
    send(request_summary(*rows), **origin)
    send(error("disk is slow", at=now - 9 * SECOND), log("queued", at=now, trace=901), **origin)
    failure = error("no block", at=now, trace=901, attributes={names.REQUEST_ID: ODD_ID})
    send(failure, **origin, resource={names.RANK: "0"})  # One worker, with or without its rank.

    page.goto("/requests?service=answered&sort=slowest")
    expect(page.locator("#requests .row-link")).to_have_text([ODD_ID, "answered-2"])
    page.get_by_role("link", name="Failed").click()
    expect(page.locator("#requests .failure")).to_have_text(["no block"])
    page.get_by_role("link", name=ODD_ID).click()
    expect(page.locator("h1")).to_have_text(ODD_ID)
    expect(page.locator(".tiles")).to_contain_text("6 on average, at most 8")
    expect(page.locator("#timeline li")).to_have_text(
        [
            "queue 20 ms",
            "prefill 290 ms",
            "decode 2.69 s",
            "first token at 310 ms",
            "failed at 3 s: no block",
        ]
    )
    expect(page.locator("#workers tbody th")).to_have_text(["gpu-3:77"])
    expect(page.locator("#worker-issues tbody th")).to_have_text(["disk is slow"])
    expect(page.locator("#logs")).to_contain_text("queued")
    expect(page.locator("#traces")).to_contain_text(trace_id(901).hex())
    page.locator("#failures").get_by_role("link", name="no block").click()
    expect(page.locator(".issue-head")).to_contain_text("1 request affected")

    page.locator(".find input").fill(ODD_ID)
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_have_text("It met a failure.")


def test_the_command_draws_the_timeline(collector, send):
    now, usage = time.time_ns(), Usage.of(1, 2)
    row = request_row("drawn", now - 4 * SECOND, now, usage=usage, flags=FAILED)
    send(request_summary(row), service="drawn")
    shown = CliRunner().invoke(app, ["request", "drawn", "--url", collector.url]).output
    assert f"{'.' * 10}{'#' * 10}|{'=' * 18}X" in shown
    assert "queue 1.00 s, prefill 1.00 s, decode 2.00 s, failed at 4.00 s" in shown


def test_a_busy_fleets_lists_have_the_slowest_and_the_failed_and_say_when_cut(busy, busy_page):
    busy_page.goto("/requests")
    expect(busy_page.locator("#extent")).to_have_text("The 100 most recent. There are more")
    busy_page.get_by_role("link", name="Slowest").click()
    expect(busy_page.locator(".row-link").first).to_have_text(busy.fleet.slow_requests[0])
    # Other tests fail hundreds of later requests, on other workers.
    busy_page.goto(f"/requests?worker={busy.planted['failed_requests'].workers[0].id}")
    busy_page.get_by_role("link", name="Failed").click()
    busy_page.get_by_role("link", name=busy.fleet.failed_requests[0], exact=True).click()
    expect(busy_page.locator("#timeline .failure")).to_contain_text("failed at")
    link = busy_page.locator("#failures tbody th a").first.get_attribute("href")
    assert link.endswith(f"?request={busy.fleet.failed_requests[0]}")


def test_a_collector_without_requests_says_how_to_name_one(empty_collector):
    assert "request_id=" in empty_collector.client.get("/requests").raise_for_status().text
    answer = empty_collector.client.get("/requests/r1")
    assert answer.status_code == 404
    assert "no request with this id is known" in answer.text
