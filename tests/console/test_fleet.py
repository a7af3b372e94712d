import re
import socket
import time

from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check, Gpu, Xid
from tests.support.batches import error, log, span
from tests.support.collector import running_collector, wait_for
from tests.support.heartbeats import beat, heartbeat, model


def cells(page, section):
    rows = page.locator(f"#{section} tbody tr").all()
    return [[text.strip() for text in one.locator("th, td").all_inner_texts()] for one in rows]


def names_in(page):
    return page.locator("#workers .row-link").all_inner_texts()


def gpu(uuid, **fields):
    return Gpu(uuid=uuid, model="H100", memory_used_bytes=60, memory_total_bytes=80, **fields)


def test_the_fleet_adds_up_and_lists_trouble_first(page, collector, send):
    xid = Xid(code=79, time_unix_micro=time.time_ns() // 1000)
    hot = {"readings": [{"throttle_reasons": 0x20, "sm_clock_mhz": 900}], "index": 3}
    for worker, fields in {
        "a-left": {"goodbye": True, "gpus": [gpu("GPU-gone")]},
        "b-well": {"gpus": [gpu("GPU-shared", temperature_celsius=61)]},
        "c-drops": {"gpus": [gpu("GPU-shared")], "dropped": 40, "counters": {"spool.full": 40}},
        "d-fault": {"gpus": [gpu("GPU-bad", temperature_celsius=88, xids=[xid], **hot)]},
    }.items():
        beat(collector, heartbeat(worker, service="sums", models=[model(steps=5)], **fields))
    send(log("fell off the bus", at=time.time_ns()), service="sums", worker="d-fault")
    send(span(), service="sums", worker="e-other-sdk")

    page.goto("/fleet?service=sums")
    workers = cells(page, "workers")
    assert names_in(page) == ["d-fault", "c-drops", "b-well", "e-other-sdk", "a-left"]
    assert "Xid 79" in workers[0][1]
    assert "None" not in page.inner_text("#workers")
    assert cells(page, "models") == [["gpt2:1", "sums", "3", "15", "compare"]]
    assert cells(page, "gpus") == [["H100", "2", "75%", "88 °C", "1"]]
    assert cells(page, "drops") == [["spool.full", "40", "1"]]

    page.keyboard.press("/")
    page.keyboard.type("gpu-BAD")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    with page.expect_navigation():
        page.locator("#workers .row-link").click()
    assert cells(page, "gpus")[0][0] == "GPU-bad"
    assert cells(page, "gpu-readings")[0][:5] == [
        "GPU-bad",
        "3",
        "unknown",
        "thermal",
        "SM 900 MHz",
    ]
    assert "fell off the bus" in page.inner_text("#logs")


def test_a_worker_with_an_impaired_check_stands_out_and_its_page_says_why(page, collector):
    held = model(1, step_kind="decode")
    held.weights.bytes = 5 << 20
    chosen = [Check(name="probes"), Check(name="layers", state=Check.OFF)]
    packed = Check(name="checksums", model="gpt2", state=Check.PARTIAL, reason="9 are packed")
    beat(collector, heartbeat("a-whole", service="blind", checks=chosen))
    beat(collector, heartbeat("b-packed", service="blind", models=[held], checks=[*chosen, packed]))

    page.goto("/fleet?service=blind")
    assert names_in(page) == ["b-packed", "a-whole"]
    with page.expect_navigation():
        page.get_by_role("link", name="1 with impaired checks").click()
    (listed,) = cells(page, "workers")
    assert "checksums partial" in listed[1]
    with page.expect_navigation():
        page.locator("#workers .row-link").click()
    assert [one[2] for one in cells(page, "checks")] == ["on", "off", "partial"]
    assert cells(page, "checks")[2] == ["checksums", "gpt2", "partial", "9 are packed"]
    assert re.search(r"5\.0 MiB\s+decode", page.inner_text("main"))


def test_what_a_worker_says_of_itself_stays_text(page, collector):
    text = '"><img src=x>&a=/../b'
    fields = {"gpus": [Gpu(uuid=text, model=text)], "models": [model(name=text)]}
    fields["checks"] = [Check(name=text, model=text, state=Check.PARTIAL, reason=text)]
    origin = {"service": "texts", "resource": {names.HOST_NAME: text}}
    beat(collector, heartbeat(text, **origin, **fields, counters={text: 1}))

    page.goto("/fleet?service=texts")
    assert page.locator("main img").count() == 0
    with page.expect_navigation():
        page.locator("#workers .row-link").click()
    assert page.inner_text("h1") == text
    assert page.locator("main img").count() == 0


def test_pages_hold_every_worker_once_and_a_destination_shows_its_backlog(page, send):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        export = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        with running_collector("--export", export) as own:
            for number in range(55):
                send(span(), to=own, worker=f"w{number:03}")

            def listed(**query):
                return re.findall(r">(w\d+)</a>", own.client.get("/fleet", params=query).text)

            assert listed() + listed(page=2) == [f"w{number:03}" for number in range(55)]
            assert listed(page=9) == listed(page=2)
            assert listed(state="live") == []
            page.goto(f"{own.url}/fleet")
            assert cells(page, "destinations")[0][2:4] == ["55", "0"]
            assert "Jaeger" not in own.client.get(f"/traces/{1:032x}").raise_for_status().text


def test_an_empty_fleet_says_how_to_send_and_mistakes_are_named(empty_collector):
    get = empty_collector.client.get
    assert "tap.init" in get("/fleet").text
    assert "no such worker" in get("/fleet?worker=nobody").text
    assert "page must be a whole number" in get("/fleet?page=0").text


def test_a_workers_page_names_its_own_issues(collector, send):
    beat(collector, heartbeat("ill", service="owned"))
    send(error("bus fault", at=time.time_ns()), service="owned", worker="ill")
    send(span(), service="owned", worker="well")

    assert "bus fault" in collector.client.get("/fleet?service=owned&worker=ill").text
    assert "badge good" not in collector.client.get("/fleet?service=owned&q=ill").text
    assert "bus fault" not in collector.client.get("/fleet?service=owned&worker=well").text


def test_a_busy_fleet_leads_to_each_kind_of_trouble(busy_page, busy):
    page, planted = busy_page, busy.planted

    def ids(name):
        return [one.id for one in planted[name].workers]

    page.goto("/fleet?service=llm-large")
    first = page.locator("#workers tbody").first
    assert planted["stuck"].workers[0].replica in first.locator(".replica").inner_text()
    assert "a step is stuck" in first.inner_text()
    assert "rank-2" in first.locator(".member", has_text="culprit").inner_text()
    with page.expect_navigation():
        first.get_by_role("link", name="1 open issue").first.click()
    assert planted["stuck"].title in page.inner_text("#issues")
    assert cells(page, "its-checks")[0][1] == "on"

    with page.expect_navigation():
        page.get_by_role("link", name="All services").click()
    assert ids("slow")[0] in page.inner_text("#paces .named")
    right = page.eval_on_selector_all("#paces circle", "all => all.map(c => c.cx.baseVal.value)")
    assert page.eval_on_selector("#paces circle.slow", "c => c.cx.baseVal.value") == max(right)
    assert re.search(r"down\s+since .* UTC.*\nConnectError", cells(page, "destinations")[0][1])
    with page.expect_navigation():
        page.get_by_role("link", name="1 with a hot GPU").click()
    assert names_in(page) == [busy.fleet.hot.id]
    assert "is at 97 °C" in page.inner_text("#workers")

    for query, leader in (("temperature", busy.fleet.hot.id), ("step_time", ids("slow")[0])):
        page.goto(f"/fleet?sort={query}")
        assert names_in(page)[0] == leader
    page.goto("/fleet?q=Xid 48")
    assert names_in(page) == ids("xid")[:1]
    for worker in (ids("widespread")[0], ids("widespread")[-1]):
        shown = busy.client.get("/fleet", params={"worker": worker}).text
        assert planted["widespread"].id in shown


def test_refused_credentials_show_as_down_with_the_way_to_retry(page, send, sink):
    sink.refuse(status=401)
    with running_collector("--export", sink.http_endpoint) as own:
        send(span(), to=own)
        wait_for(lambda: own.api("status")["destinations"][0]["parked"])
        page.goto(f"{own.url}/fleet")
        said = CliRunner().invoke(app, ["status", "--url", own.url]).output
    for shown in (page.inner_text("#destinations"), said):
        assert re.search(r"down\s+since\s.* UTC[^$]*401[^$]*parked retry --destination", shown)
