import functools
import itertools
import json
import re

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from playwright.sync_api import expect
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto import attributes as names
from tests.support.batches import START, anomaly, bulky_span, error, exception, log, span, trace_id

MILLISECOND = 10**6
LONG = 2**100 + 708  # no trace of the busy fleet


def timed(name, start, end, **options):
    made = span(name, at=START + end * MILLISECOND, **options)
    made.start_time_unix_nano = START + start * MILLISECOND
    return made


def address(number):
    return f"/traces/{number:032x}"


def span_names(page):
    return page.locator(".span .name b").all_inner_texts()


def test_the_waterfall_shows_the_tree_in_time_with_its_failure_and_logs(page, send):
    root = timed("generate", 0, 100, trace=701, attributes={names.REQUEST_ID: "r1"})
    decode = timed("decode", 50, 100, trace=701, parent=root)
    step = timed("step", 75, 100, trace=701, parent=decode, events=[exception("no memory")])
    send(step, timed("late", 60, 70, trace=701, parent=root), service="tree")
    send(decode, root, service="tree")
    send(log("queue at 90", trace=701, span_id=step.span_id), log("other"), service="tree")

    page.goto(address(701))
    assert span_names(page) == ["generate", "decode", "step", "late"]
    whole, _, last, _ = (bar.bounding_box() for bar in page.locator(".span rect").all())
    assert last["width"] == pytest.approx(whole["width"] / 4, abs=3)
    assert last["x"] == pytest.approx(whole["x"] + whole["width"] * 0.75, abs=3)
    assert "ValueError: no memory" in page.inner_text("main > .notice")
    assert page.locator("#logs td.text").all_inner_texts() == ["queue at 90"]
    jaeger = page.get_by_role("link", name="Open in Jaeger").get_attribute("href")
    assert jaeger == f"https://jaeger.example/trace/{701:032x}"
    assert page.get_by_role("link", name="r1").get_attribute("href").endswith("requests/r1")

    page.locator(".failed summary").press("Enter")
    assert "queue at 90" in page.inner_text(".failed .opened")
    page.goto(f"{address(701)}?root={decode.span_id.hex()}")
    assert span_names(page) == ["decode", "step"]


def test_a_link_finds_its_span_among_thousands(collector, send):
    chain = [timed("op0", 0, 5000, trace=702)]
    for n in range(1, 5000):
        chain.append(timed(f"op{n}", n, 5000, trace=702, parent=chain[-1]))
    send(*chain, service="long")

    found = collector.client.get(address(702), params={"span": chain[4321].span_id.hex()}).text
    assert found.partition('id="selected" open')[2].partition("</b>")[0].endswith(">op4321")
    assert "4,251 to 4,500 of 5,000 spans" in found
    assert collector.client.get(address(702), params={"q": "OP4999"}).text.count("<details") == 1


def test_orphans_loops_repeats_and_odd_times_leave_every_span_shown_once(collector, send):
    one, two = span("one", trace=703), span("two", trace=703, at=2**64 - 1)
    one.parent_span_id, two.parent_span_id = two.span_id, one.span_id
    orphan = span("orphan", trace=703, parent=span(), at=0)
    send(one, two, orphan, timed("backwards", 9, 1, trace=703), service="odd-trace")
    send(orphan, one, service="odd-trace")

    assert collector.client.get(address(703)).text.count("<details") == 4


def test_a_span_shows_its_tensors_and_its_text_as_text(page, send):
    text = '"><img src=x>'
    bad = anomaly(text, attributes={text: text})
    bad.trace_id = trace_id(704)
    send(span(text, trace=704, events=[exception(text)]), bad, service="texts-in-trace")

    page.goto(f"{address(704)}?span={bad.span_id.hex()}")
    assert page.inner_text("#selected tr.bad th") == text
    assert text in span_names(page)
    assert page.locator("main img").count() == 0


def test_a_trace_without_spans_still_shows_its_logs(collector, send):
    assert collector.client.get(address(705)).status_code == 404
    assert collector.client.get("/traces/xyz").status_code == 400
    send(log("unsampled request", trace=705), service="logs-only")
    assert "unsampled request" in collector.client.get(address(705)).raise_for_status().text


def test_repeats_of_a_failure_do_not_crowd_out_another(page, send):
    messages = ["no memory"] * 4 + ["timed out"]
    spans = [timed("step", n, 9, trace=706, events=[exception(m)]) for n, m in enumerate(messages)]
    send(*spans, service="repeats")

    page.goto(address(706))
    first, second = page.locator("main > .notice").all_inner_texts()
    assert first.endswith("no memory and so did 3 other spans")
    assert second.endswith("timed out")
    assert "5 failed" in page.inner_text(".tiles")


def test_a_trace_too_large_to_show_says_so_and_shows_its_late_failure(collector, send):
    for _ in range(6):
        send(*(bulky_span(1_500_000, trace=707) for _ in range(2)), service="large")
    send(span(trace=707), span("late", trace=707, events=[exception("no memory")]), service="large")

    shown = collector.client.get(address(707)).text
    assert all(part in shown for part in ("too large", "1 failed", "no memory", "<dd>14</dd>"))


def test_the_slow_span_among_thousands_and_the_one_error_are_in_sight_at_once(
    busy_page, busy, send
):
    page, send = busy_page, functools.partial(send, to=busy)
    # The root and the loop each have more own time than the slow step.
    root = timed("POST /chat", 0, 15_000, trace=LONG)
    loop = timed("generate", 10, 11_000, trace=LONG, parent=root)
    steps, at = [], 10
    for n in range(4998):
        took = 800 if n == 3600 else 1
        steps.append(timed("decode", at, at + took, trace=LONG, parent=loop))
        at += took + 1
    records = [log(f"token {n}", at=START + n * MILLISECOND, trace=LONG) for n in range(834)]
    records[150].CopyFrom(
        error("cache lost", at=START + 150 * MILLISECOND, trace=LONG, attributes={"shard": 7})
    )
    send(root, service="front")
    send(loop, *steps, service="engine")
    send(*records[:800], service="engine")
    send(*records[800:], service="front")

    page.goto(address(LONG))
    expect(page.locator(".notice", has_text="cache lost")).to_be_in_viewport()
    assert page.locator("#names tbody tr").first.inner_text().split() == (
        ["decode", "5.8", "s", "5.8", "s", "4,998", "1", "ms", "800", "ms", "engine"]
    )
    assert page.locator(".span .service").all_inner_texts()[:2] == ["front", "engine"]
    fills = page.eval_on_selector_all(".span rect", "all => all.map(r => getComputedStyle(r).fill)")
    assert fills[0] != fills[1] == fills[2]
    page.click("#slowest a")
    expect(page.locator("#selected")).to_be_in_viewport()
    assert steps[3600].span_id.hex() in page.inner_text("#selected")

    page.click(".notice.logged a")
    expect(page.locator("#log-51")).to_be_in_viewport()
    page.click("#log-51 summary")
    assert page.inner_text("#log-51 dl").split()[-2:] == ["shard", "7"]
    assert "101 to 200 of 834 records" in page.inner_text("main")
    page.select_option("#logs [name=logs_from]", "front")
    expect(page.locator("#logs td.text")).to_have_count(34)


def messages(collector, trace, **query):
    shown = collector.client.get(address(trace), params=query).raise_for_status().text
    return re.findall(r'<td class="mono text">(.*?)</td>', shown.partition('id="logs"')[2])


def test_pages_of_logs_skip_nothing_and_filters_narrow_them(collector, send):
    step = span(trace=709)
    records = [log(f"m{n}", at=START + n * MILLISECOND, trace=709) for n in range(205)]
    records[7].severity_number, records[8].span_id = 13, step.span_id
    send(*records[100:], service="paged")
    send(*records[:100], service="paged")

    pages = [messages(collector, 709, logs_page=n) for n in (1, 2, 3)]
    assert list(itertools.chain(*pages)) == [f"m{n}" for n in range(205)]
    assert messages(collector, 709, severity="warning") == ["m7"]
    assert messages(collector, 709, logs_in=step.span_id.hex()) == ["m8"]
    assert messages(collector, 709, text="M204") == ["m204"]
    assert messages(collector, 709, logs_from="nobody") == []
    for bad in ({"severity": "loud"}, {"logs_page": "0"}, {"status": "odd"}):
        assert collector.client.get(address(709), params=bad).status_code == 400


def test_each_logged_error_links_to_its_own_row(collector, send):
    records = [log(f"m{n}", at=START + n * MILLISECOND, trace=712) for n in range(205)]
    for n in (3, 99, 100):
        records[n].severity_number = 17
    send(*records, service="linked")

    shown = collector.client.get(address(712)).text
    links = re.findall(r'logs_page=(\d)#(log-\d+)">logged an error.*?<strong>(.*?)<', shown)
    assert [message for *_, message in links] == ["m3", "m99", "m100"]
    for number, row, message in links:
        linked = collector.client.get(address(712), params={"logs_page": number}).text
        assert f">{message}<" in linked.partition(f'id="{row}"')[2].partition("</tr>")[0]


def test_a_handled_exception_fails_no_span_and_no_request(collector, send):
    ok = Status(code=Status.STATUS_CODE_OK)
    named = {names.REQUEST_ID: "handled-1"}
    root = span("serve", trace=710, attributes=named, status=ok, events=[exception("retried")])
    send(root, service="handled")
    send(span("fetch", trace=710, parent=root, status=ok, events=[exception()]), service="handled")

    shown = collector.client.get(address(710)).text
    assert "none failed" in shown
    assert "handled exception" in shown
    assert collector.api("requests/handled-1")["outcome"] == "ok"
    assert not collector.api("requests", service="handled", outcome="failed")["requests"]
    assert len(collector.api("issues", service="handled")["issues"]) == 2
    printed = CliRunner().invoke(app, ["trace", f"{710:032x}", "--url", collector.url]).stdout
    assert "handled ValueError: retried" in printed
    assert "✗" not in printed


def test_the_command_line_sums_a_trace_up_as_the_page_does(collector, send):
    root = timed("serve", 0, 1000, trace=711)
    steps = [timed("step", 500 + n, 501 + n, trace=711, parent=root) for n in range(5)]
    late = timed("step", 600, 700, trace=711, parent=root, events=[exception("no memory")])
    send(root, timed("prefill", 0, 400, trace=711, parent=root), *steps, late, service="summed")
    send(log(trace=711), error("gave up", trace=711), service="summed")

    command = ["trace", f"{711:032x}", "--summary", "--url", collector.url]
    printed = " ".join(CliRunner().invoke(app, command).stdout.split())
    shown = collector.client.get(address(711)).text
    assert "Slowest span prefill" in printed
    assert shown.partition('id="slowest"')[2].partition("</a>")[0].endswith(">prefill")
    assert "495 ms 1 s 1 s 1 s 1 0 summed serve" in printed
    for fact in ("the median of 6 is 1 ms", "ValueError: no memory", "gave up"):
        assert fact in printed
        assert fact in shown
    answer = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert answer == collector.api(f"traces/{711:032x}/summary")
