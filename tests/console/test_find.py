"""The box in the top bar, and `tensortap find`."""

import shlex
import time

from playwright.sync_api import expect
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto.request_records import FOR_SPAN
from tests.support.batches import log, request_row, request_summary, span, trace_id


def matches(collector, pasted):
    answer = collector.client.get("/api/v1/find", params={"id": pasted})
    return [(one["kind"], one["id"]) for one in answer.json().get("matches", ())]


def test_an_id_is_found_however_it_was_copied(collector, send):
    now, trace = time.time_ns(), trace_id(0xABC1).hex()
    rows = [request_row(name, now, now) for name in ("pasted-1", '"pasted-2"')]
    unsampled = request_row("unsampled", now, now, trace=0xABC2, flags=FOR_SPAN)
    send(request_summary(*rows, unsampled), span(trace=0xABC1, at=now), service="pasted")
    parent = f"00-{trace}-b7ad6b7169203331-01"
    for pasted in (trace.upper(), parent, f"Traceparent: {parent}", f'"traceparent": "{parent}",'):
        assert matches(collector, pasted) == [("trace", trace)]
    for pasted in (" 'pasted-1' ", "\u201cpasted-1\u201d", "X-Request-Id: pasted-1"):
        assert matches(collector, pasted) == [("request", "pasted-1")]
    assert matches(collector, '"pasted-2"') == [("request", '"pasted-2"')]
    assert matches(collector, trace_id(0xABC2).hex()) == [("request", "unsampled")]
    for pasted, status in ((" ", 400), ('""', 404), (parent.replace("abc1", "abc3"), 404)):
        assert collector.client.get("/find", params={"id": pasted}).status_code == status


def test_each_kind_of_id_of_a_busy_fleet_leads_to_its_page(busy):
    stuck, xid = busy.planted["stuck"], busy.planted["xid"]
    worker, gpu = stuck.workers[0], xid.workers[0].more_gpus[-1]
    for pasted, kind, name, shown in [
        (stuck.id[:8].upper(), "issue", stuck.id, stuck.id),
        (f"`{worker.id}`", "worker", worker.id, worker.id),
        (f"{worker.replica}/rank-2", "worker", worker.id, worker.id),
        (worker.replica, "replica", worker.replica, worker.id),
        (worker.host.upper(), "host", worker.host, worker.id),
        (gpu[4:14].upper(), "gpu", gpu, xid.workers[0].id),
        (gpu.lower(), "gpu", gpu, xid.workers[0].id),
    ]:
        assert matches(busy, pasted) == [(kind, name)]
        page = busy.client.get("/find", params={"id": pasted}, follow_redirects=True)
        assert shown in page.raise_for_status().text


def test_several_matches_are_listed(page, collector, send):
    now = time.time_ns()
    send(request_summary(request_row("<twin>", now, now)), service="twins", worker="<twin>")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/requests?service=twins")
    assert page.locator("html").evaluate("page => page.scrollWidth") == 390
    page.locator(".find input").fill("<twin>")
    page.keyboard.press("Enter")
    expect(page.locator("#matches .badge")).to_have_text(["request", "worker"])
    page.locator("#matches a").first.click()
    expect(page.locator("#verdict")).to_be_visible()

    def run(pasted):
        return CliRunner().invoke(app, ["find", pasted, "--url", collector.url])

    assert run("<twin>").output.endswith("tensortap request '<twin>'\ntensortap workers '<twin>'\n")
    assert run("no-twin").exit_code == 4


def test_the_commands_that_find_suggests_show_the_match(collector, send):
    now, pod = time.time_ns(), {"k8s.pod.name": "suggested-pod"}
    send(request_summary(request_row("-dashed", now, now)), service="suggested", resource=pod)
    send(log("no span of it", trace=0xABC4), service="suggested", resource=pod)
    run = CliRunner(env={"TENSORTAP_URL": collector.url}).invoke
    for pasted, shown in [
        ("-dashed", "Timeline"),
        (trace_id(0xABC4).hex(), "no span of it"),
        ("suggested-pod", "suggested"),
    ]:
        command = run(app, ["find", "--", pasted]).stdout.splitlines()[-1]
        assert shown in run(app, shlex.split(command)[1:]).stdout, command
