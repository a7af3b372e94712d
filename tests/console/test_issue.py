"""One issue's page leads to its culprit, on a busy fleet."""

import time

from playwright.sync_api import expect

from tensortap_collector.cli.issue import show_issue
from tensortap_collector.cli.output import Terminal
from tensortap_proto import attributes as names
from tests.support.batches import error
from tests.support.collector import wait_for


def open_issue(page, planted, query=""):
    page.goto(f"/issues/{planted.id}{query}")
    return planted.workers[0]


def test_the_gpu_tile_names_the_gpu_of_the_xid(busy_page, busy):
    worker = open_issue(busy_page, busy.planted["xid"])
    expect(busy_page.locator("#gpu")).to_contain_text(f"GPU 3{worker.more_gpus[-1]}")


def test_the_page_opens_on_a_dated_occurrence_of_the_blamed_host(busy_page, busy):
    open_issue(busy_page, busy.planted["one_host"])
    expect(busy_page.locator(".blame")).to_contain_text("97% on host gpu-17")
    expect(busy_page.locator("#worker")).to_contain_text("on gpu-17")
    expect(busy_page.locator("#chosen")).to_contain_text("An occurrence on the culprit")
    expect(busy_page.locator("#chosen")).to_contain_text("UTC")

    busy_page.locator(".samples a").last.click()
    expect(busy_page.locator("#chosen")).to_contain_text("not the culprit's")


def test_a_hang_and_a_slow_replica_lead_to_their_culprit_with_the_evidence(busy_page, busy):
    for name in ("slow", "stuck"):
        worker = open_issue(busy_page, busy.planted[name])
        expect(busy_page.locator("#worker")).to_contain_text(worker.id)
        expect(busy_page.locator("#gpu")).to_contain_text(worker.gpu)
        expect(busy_page.locator("#evidence")).to_be_visible()
    expect(busy_page.locator("#replica")).to_contain_text(worker.replica)


def test_an_issue_opened_from_a_request_shows_its_occurrence_or_says_that_it_is_gone(
    busy_page, busy, send, capsys
):
    now = time.time_ns()
    ids = [[f"own-{n}-{row}" for row in range(200 if n == 8 else 1)] for n in range(10)]
    send(
        *(
            error(f"bad prompt {n}", at=now + n * 1000, attributes={names.REQUEST_ID: own})
            for n, own in enumerate(ids)
        ),
        to=busy,
        service="from-a-request",
    )
    (issue,) = busy.api("issues", service="from-a-request")["issues"]

    busy_page.goto(f"/issues/{issue['id']}?request=own-8-150")
    expect(busy_page.locator("#request a")).to_have_text("own-8-150")
    expect(busy_page.locator("#occurrence")).to_contain_text("bad prompt 8")
    expect(busy_page.locator("#requests a:visible")).to_have_count(5)
    busy_page.get_by_text("195 more").click()
    expect(busy_page.locator("#requests a:visible")).to_have_count(200)

    busy_page.goto(f"/issues/{issue['id']}?request=own-2-0")
    expect(busy_page.locator("#not-kept")).to_contain_text("its occurrence was not kept")

    for request_id, said in (("own-8-150", "requests  own-8-150, "), ("own-2-0", "was not kept")):
        show_issue(Terminal(), busy.api(f"issues/{issue['id']}", request_id=request_id))
        printed = capsys.readouterr().out
        assert said in printed
        assert "own-8-199" not in printed


def test_a_regressed_issue_blames_the_host_that_has_it_now(busy_page, busy, send):
    def fail(host, count):
        record = error("link down", at=time.time_ns(), attributes={names.ERROR_COUNT: count})
        send(record, to=busy, service="repaired", worker=host, resource={names.HOST_NAME: host})

    fail("old", 800)
    (issue,) = busy.api("issues", service="repaired")["issues"]
    busy_page.goto(f"/issues/{issue['id']}")
    busy_page.get_by_role("button", name="Resolve").click()
    expect(busy_page.get_by_role("button", name="Reopen")).to_be_visible()
    fail("new", 80)
    busy_page.reload()
    expect(busy_page.locator(".blame")).to_contain_text("100% on host new")
    expect(busy_page.locator("#coverage")).to_contain_text("before it was resolved are left out")
    busy_page.get_by_role("link", name="all", exact=True).click()
    busy_page.wait_for_url("**trend=all")
    # The count of live workers may be ten seconds old, and lack the new host.
    wait_for(lambda: busy_page.reload() and "91% on host old" in busy_page.inner_text(".blame"))
