import pytest

from tensortap_proto import attributes as names
from tests.support.batches import START, anomaly, bulky_span, exception, log, span, trace_id

MILLISECOND = 10**6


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
