"""The list of issues, and an issue's page."""

import time

from playwright.sync_api import expect

from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import LastSteps
from tests.support.batches import anomaly, error, exception, log, span, tensor, trace_id

MARKUP = """<img src=x id=injected>"'&amp;{{7*7}}"""


def titles(page):
    page.wait_for_load_state()
    return page.locator("a.row-link").all_inner_texts()


def issue_of(collector, words, service="llm"):
    (issue,) = collector.api("issues", q=words, service=service)["issues"]
    return issue


def test_filters_and_search_narrow_the_list(page):
    page.goto("/?service=llm")
    assert len(titles(page)) == 7
    storm = page.get_by_role("row").filter(has_text="block table")
    expect(storm).to_contain_text("100,000")
    expect(storm.get_by_role("img", name="100,000 in the last 60 minutes")).to_be_visible()

    page.get_by_label("Kind").select_option("tensor")
    expect(page.locator("a.row-link")).to_have_text(["NaN in transformer.h.3.mlp.c_fc"])
    page.wait_for_load_state()
    page.get_by_label("Search", exact=True).fill("OUT memory")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="No issue matches")).to_be_visible()
    page.wait_for_load_state()
    page.get_by_label("Kind").select_option("")
    expect(page.locator("a.row-link")).to_contain_text(["CUDA out of memory"])


def test_an_issue_shows_the_last_steps_and_why_memory_ran_out(page, collector, send):
    ended = {"state": "ENDED", "load": 8, "micros": 5000, "kv_cache_usage": 0.5}
    # The collector redacts again, which must not damage the encoded steps.
    ids = [MARKUP, "password=[REDACTED]"]
    large = {"state": "OPEN", "load": 80, "earlier_steps": 9, "largest_earlier": 8}
    steps = LastSteps(
        steps=[ended, large | {"request_ids": ids}],
        out_of_memory={"source": "KERNEL", "cgroup_oom_kills": 3},
    )
    carried = {names.LAST_STEPS: steps.SerializeToString()}
    send(error("killed", at=time.time_ns(), attributes=carried), service="steps")
    issue_id = issue_of(collector, "killed", "steps")["id"]
    (sample,) = collector.api(f"issues/{issue_id}")["samples"]
    assert [step["seconds"] for step in sample["last_steps"]] == [0.005, None]
    assert sample["out_of_memory"]["causes"] == ["outsized_batch"]
    page.goto(f"/issues/{issue_id}")
    expect(page.locator("#memory")).to_contain_text("10.0 times the largest of the 9 steps")
    expect(page.locator("#last-steps tbody tr").first).to_contain_text("50%")
    expect(page.locator("#last-steps tr.bad a")).to_have_text(ids)


def test_an_issue_is_resolved_regresses_and_is_muted(page, collector, send):
    send(error("the cache is cold", at=time.time_ns()), service="triage")
    page.goto("/?service=triage")
    page.get_by_role("button", name="Resolve the cache is cold").click()
    expect(page.get_by_role("status")).to_contain_text("is now resolved")
    assert titles(page) == []
    assert issue_of(collector, "cache", "triage")["status"] == "resolved"

    send(error("the cache is cold", at=time.time_ns()), service="triage")
    page.get_by_role("link", name="Regressed").click()
    page.get_by_role("link", name="the cache is cold").click()
    page.get_by_role("button", name="Mute").click()
    expect(page.get_by_role("button", name="Unmute")).to_be_visible()
    assert issue_of(collector, "cache", "triage")["status"] == "muted"


def test_an_issue_shows_its_blame_breakdowns_stack_and_preceding_logs(page, collector):
    issue = issue_of(collector, "ECC")
    workers = collector.planted["bad_host"].workers
    page.goto(f"/issues/{issue['id']}")
    expect(page.locator(".blame")).to_contain_text(f"100% on host {workers[0].host}")
    culprit = page.locator("#breakdowns li").first
    expect(culprit).to_contain_text(f"{workers[0].host} culprit 100% of the occurrences 19%")
    expect(page.locator("#stack")).to_contain_text("serving/runner.py")
    expect(page.locator("#stack .cause")).to_contain_text("RuntimeError: CUDA error")
    expect(page.locator("#logs")).to_contain_text("generated")

    other = page.locator(".samples a:not([aria-current])").first
    worker = next(w for w in workers if w.id == other.locator("span").inner_text())
    other.click()
    expect(page.locator("#gpu")).to_contain_text(worker.gpu)
    expect(page.locator("#worker")).to_contain_text(worker.id)


def test_the_layer_the_request_and_the_gpu_are_each_one_click_from_an_alert(page, collector, send):
    now, request = time.time_ns(), {names.ANOMALY_REQUEST_IDS: ["req-7"]}
    bad = anomaly("h.3.mlp", at=now, attributes=request)
    bad.trace_id = trace_id(0xA1E47)
    send(bad, service="alerted", resource={names.GPU_ID: "GPU-f00d"})
    link = f"/issues/{issue_of(collector, 'NaN', 'alerted')['id']}"
    for answer, name, place in (
        ("#layer", "h.3.mlp", "/tensors?"),
        ("#request", "req-7", "/requests/req-7"),
        ("#gpu", "GPU-f00d", "/fleet?"),
    ):
        page.goto(link)
        expect(page.locator("#layers tr.bad")).to_contain_text("h.3.mlp first bad")
        with page.expect_navigation() as arrival:
            page.locator(answer).get_by_role("link", name=name).click()
        assert arrival.value.status == 200
        assert place in page.url
        assert name in page.locator("main").text_content()


def test_an_anomaly_shows_its_dtype_and_suspects_the_input_only_of_a_first_layer(collector, send):
    first, later = (anomaly(name, block=name, at=time.time_ns()) for name in ("conv", "head"))
    del first.events[:]
    first.events.append(tensor("conv", nan=8))
    send(first, later, service="speech")
    first_page, later_page = (
        collector.client.get(f"/issues/{issue_of(collector, name, 'speech')['id']}").text
        for name in ("conv", "head")
    )
    assert ">float32<" in first_page
    assert "may also be in the input" in first_page
    assert "may also be in the input" not in later_page


def test_every_kind_of_issue_has_a_page(collector):
    for issue in collector.api("issues", service="llm")["issues"]:
        for period in ("1h", "30d"):
            page = collector.client.get(f"/issues/{issue['id']}", params={"trend": period})
            assert issue["title"] in page.raise_for_status().text
    status = collector.client.get(f"/issues/{issue_of(collector, 'UNSUPPORTED')['id']}")
    assert "/warp/GridSample" in status.text


def test_an_occurrence_that_is_no_longer_kept_gives_way_to_another(collector):
    page = collector.client.get(f"/issues/{issue_of(collector, 'ECC')['id']}?sample=1")
    assert "This is another" in page.text


def test_a_request_a_trace_or_an_issue_is_found_by_its_id(collector, send):
    looks_like_a_trace = "ab" * 16
    described = {names.REQUEST_ID: looks_like_a_trace}
    failed = span(trace=0xF1D, at=time.time_ns(), attributes=described, events=[exception("lost")])
    send(failed, service="finding")
    issue = issue_of(collector, "lost", "finding")

    def find(wanted):
        return collector.client.get("/find", params={"id": wanted}, follow_redirects=True)

    assert find(f" {issue['id'].upper()} ").url.path == f"/issues/{issue['id']}"
    assert find(failed.trace_id.hex()).url.path == f"/traces/{failed.trace_id.hex()}"
    assert issue["title"] in find(looks_like_a_trace).text
    assert "no request with this id is known" in find("req-never").text


def test_what_a_worker_sent_stays_text(page, collector, send):
    now, origin = time.time_ns(), {"service": MARKUP, "worker": MARKUP}
    origin["resource"] = {names.HOST_NAME: MARKUP, names.GPU_ID: MARKUP}
    send(log(f"{MARKUP}\x1b[2J\u202e", at=now - 10**6), **origin)
    failure = exception(MARKUP, "Error", {names.EXCEPTION_STACKTRACE: MARKUP})
    send(span(MARKUP, at=now, attributes={names.REQUEST_ID: MARKUP}, events=[failure]), **origin)
    (issue,) = collector.api("issues", service=MARKUP)["issues"]

    page.goto(f"/issues/{issue['id']}")
    for part in ("h1", "#request", "#gpu", "#worker", "#stack", "#breakdowns"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator("#logs")).to_contain_text(MARKUP + r"\x1b[2J\u202e")
    expect(page.locator("#injected")).to_have_count(0)
    page.locator(".about").get_by_role("link", name=MARKUP).click()
    expect(page.get_by_label("Service")).to_have_value(MARKUP)
    assert titles(page) == [issue["title"]]
    expect(page.locator("#injected")).to_have_count(0)
