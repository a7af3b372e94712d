import time

from playwright.sync_api import expect

from tensortap_proto import attributes as names
from tensortap_proto.request_records import Usage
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
    send(error("no block", at=now, trace=901, attributes={names.REQUEST_ID: ODD_ID}), **origin)

    page.goto("/requests?service=answered&sort=slowest")
    expect(page.locator("#requests tbody th")).to_have_text([ODD_ID, "answered-2"])
    page.get_by_role("link", name=ODD_ID).click()
    expect(page.locator("h1")).to_have_text(ODD_ID)
    expect(page.locator(".tiles")).to_contain_text("6 on average, at most 8")
    expect(page.locator("#worker-issues tbody th")).to_have_text(["disk is slow"])
    expect(page.locator("#logs")).to_contain_text("queued")
    expect(page.locator("#traces")).to_contain_text(trace_id(901).hex())
    page.locator("#failures").get_by_role("link", name="no block").click()
    expect(page.locator(".issue-head")).to_contain_text("1 request affected")

    page.locator(".find input").fill(ODD_ID)
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_have_text("It met a failure.")


def test_a_collector_without_requests_says_how_to_name_one(empty_collector):
    assert "request_id=" in empty_collector.client.get("/requests").raise_for_status().text
    answer = empty_collector.client.get("/requests/r1")
    assert answer.status_code == 404
    assert "no request with this id is known" in answer.text
