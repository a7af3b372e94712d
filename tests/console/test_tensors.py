import re
import time

import pytest
from typer.testing import CliRunner

from tensortap_collector import formats
from tensortap_collector.cli.app import app
from tensortap_collector.query.shapes import timestamp
from tensortap_proto import attributes as names
from tests.support.batches import SECOND, anomaly, batch, error, tensor, window
from tests.support.heartbeats import beat, heartbeat, model

NOW = 0
LAYERS = ["h.0", "h.1", "h.2", "h.3", "h.4"]


@pytest.fixture(autouse=True)
def _present(monkeypatch):
    """Taken anew for each test, which may run minutes after the import."""
    monkeypatch.setitem(globals(), "NOW", time.time_ns())


def healthy(age, *, gains=None, layers=LAYERS, batch=1, traffic=1, kind="decode", model="gpt2"):
    """Ten seconds in which each layer's typical rms is 1, or its gain. `traffic` moves totals."""
    levels = dict.fromkeys(layers, 1) | (gains or {})
    measured = (
        tensor(name, typical_rms=rms, l2norm=rms * traffic * 10.0 * batch**0.5, count=700 * batch)
        for name, rms in levels.items()
    )
    span = window(*measured, at=NOW - age * SECOND, step_kind=kind, model=model)
    span.start_time_unix_nano = span.end_time_unix_nano - 10 * SECOND
    return span


def differs(layer, *, age=0, kind="divergence", model="gpt2", version="1"):
    """The one record with which a fleet check reports it."""
    attributes = {
        names.ISSUE_KIND: kind,
        names.FINGERPRINT: [kind, model, layer],
        names.ISSUE_TENSOR: layer,
        names.MODEL_NAME: model,
        names.MODEL_VERSION: version,
    }
    return error(f"{layer} of {model} differs", at=NOW - age * SECOND, attributes=attributes)


def html(collector, **query):
    return collector.client.get("/tensors", params=query).raise_for_status().text


def first_bad(text):
    return re.findall(r'id="first-bad">.*?<bdi>(.*?)</bdi>', text, re.DOTALL)


def row(page, layer):
    return page.locator(".heat tbody tr", has=page.get_by_role("link", name=layer, exact=True))


def shown_layers(page):
    return page.locator(".heat .row-link").all_inner_texts()


def test_the_map_opens_on_the_troubled_replica_and_marks_its_first_bad_layer(page, send):
    request = {names.ANOMALY_REQUEST_IDS: ["r7"]}
    send(
        healthy(40),
        anomaly("h.3", at=NOW - 30 * SECOND),
        anomaly("h.3.mlp", at=NOW - 29 * SECOND, attributes=request),
        anomaly("h.1", block="h.1", at=NOW - 20 * SECOND),
        service="marked",
        worker="bad",
    )
    send(healthy(0), service="marked", worker="good")

    page.goto("/tensors?service=marked")
    assert page.inner_text("h1") == "gpt2:1 on bad"
    assert shown_layers(page) == ["h.0", "h.1", "h.2", "h.3.mlp", "h.3", "h.4"]
    assert page.locator("tr:has-text('first bad') .row-link").all_inner_texts() == ["h.3.mlp"]
    assert row(page, "h.1").locator(".anomaly").count() == 1
    assert row(page, "h.0").locator(".gap").count() == 40  # the last 20 of 30 seconds
    assert page.get_by_role("link", name="Trace of r7").is_visible()
    with page.expect_navigation():
        page.get_by_role("link", name="nan in h.3.mlp").click()
    assert "nan in h.3.mlp" in page.inner_text("h1")


def test_a_replica_is_compared_with_peers_of_its_shard_at_any_batch_size(page, send, collector):
    for worker, shard, shape in [
        ("own", "0", {"gains": {"h.3": 4}}),
        ("peer-1", "0", {"batch": 16}),
        ("peer-2", "0", {"batch": 4, "traffic": 30}),
        ("unlike", "0", {"kind": "up to 64 values a row"}),
        ("stranger", "1", {"gains": {"h.3": 4}}),
    ]:
        held = model(1)
        held.weights.shard = shard
        beat(collector, heartbeat(worker, service="peers", models=[held]))
        send(healthy(10, **shape), healthy(0, **shape), service="peers", worker=worker)

    page.goto("/tensors?service=peers&worker=own")
    assert page.inner_text(".against") == "Against 2 peers"
    ratios = [
        text.rstrip("\N{MULTIPLICATION SIGN}")
        for text in page.locator("td.ratio").all_inner_texts()
    ]
    assert ratios == ["1.00", "1.00", "1.00", "▲ 4.00", "1.00"]


def test_a_diverging_layer_is_the_first_bad_one_where_there_is_no_anomaly(page, send):
    send(healthy(5), service="drift", worker="odd")
    send(healthy(0), service="drift", worker="usual")
    issue = {names.ISSUE_KIND: "divergence", names.FINGERPRINT: "d", names.ISSUE_TENSOR: "h.2"}
    send(error("h.2 diverges", at=NOW, attributes=issue), service="drift", worker="odd")

    page.goto("/tensors?service=drift")
    assert page.inner_text("h1") == "gpt2:1 on odd"
    assert "first bad" in row(page, "h.2").inner_text()
    page.goto("/tensors?service=drift&worker=usual")
    assert "first bad" not in page.inner_text("main")


def test_a_jump_has_an_arrow_and_the_keyboard_reaches_its_figures(page, send):
    send(healthy(20), healthy(10), healthy(0, gains={"h.1": 8}), service="jump")

    page.goto("/tensors?service=jump")
    assert row(page, "h.1").inner_text().count("▲") == 20
    assert "▲" not in row(page, "h.0").inner_text()
    with page.expect_navigation():
        for key in ("j", "j", "Enter"):
            page.keyboard.press(key)
    assert page.locator("#layer tbody td:nth-child(6)").all_inner_texts() == ["80", "10", "10"]


def test_traffic_and_other_kinds_of_step_get_no_arrow(page, send):
    unlike = healthy(10, gains={"h.1": 8}, kind="up to 64 values a row")
    unsampled = healthy(20, gains={"h.1": 8}, kind=None)
    send(healthy(40), healthy(30), unsampled, unlike, healthy(0, traffic=30), service="calm")

    page.goto("/tensors?service=calm")
    assert not {"▲", "▼"} & set(row(page, "h.1").inner_text())


def test_a_link_with_a_time_and_the_earlier_button_go_back(page, send):
    send(healthy(900, layers=["old"]), healthy(0, layers=["new"]), service="past")

    page.goto("/tensors?service=past")
    assert shown_layers(page) == ["new"]
    page.get_by_role("link", name="Earlier").click()
    page.wait_for_url("**until=**")
    assert shown_layers(page) == ["old"]
    page.goto(f"/tensors?service=past&at={timestamp(NOW // 1000 - 905 * 10**6)}")
    assert shown_layers(page) == ["old"]


def test_the_bad_layer_stays_on_a_map_that_cannot_hold_every_layer(collector, send):
    many = [f"h.{n}" for n in range(200)]
    send(healthy(5, layers=many), anomaly("h.199", block="h.199", at=NOW), service="deep")

    whole = collector.client.get("/tensors?service=deep").text
    assert "<bdi>h.199</bdi>" in whole
    assert "40 more layers" in whole
    assert collector.client.get("/tensors?service=deep&name=h.18?").text.count("<bdi>") == 10


@pytest.mark.parametrize("statistic", ["rms", "absmax", "l2norm", "mean", "zeros"])
def test_any_figures_can_be_drawn(collector, send, statistic):
    figures = [0.0, 5e-324, 1.7e308, -1.0, float("nan"), float("inf")]
    odd = [
        tensor(f"t{n}", typical_rms=x, l2norm=x, absmax=x, mean=x, zeros=n, count=n * 7)
        for n, x in enumerate(figures)
    ]
    for worker in ("a", "b"):
        measured = window(*odd, tensor("bare"), at=NOW, step_kind="decode")
        send(measured, service="odd", worker=worker)

    answer = collector.client.get(f"/tensors?service=odd&statistic={statistic}&layer=t4")
    assert answer.text.count("<bdi>") == 7


def test_a_tensors_name_stays_text(page, send):
    name = '"><img src=x>'
    send(healthy(5, layers=[name]), anomaly(name, block=name, at=NOW), service="named", worker=name)

    page.goto("/tensors?service=named")
    with page.expect_navigation():
        page.locator(".row-link").click()
    assert page.inner_text("#layer h2") == name
    assert page.locator("main img").count() == 0


def test_long_names_of_models_fit_a_phone_whole(page, collector, send):
    name, version = "an_organisation/" + "Model_70B_" * 6, "release_2026_10_" * 3
    send(window(tensor("h.0"), model=name, version=version, at=NOW), service="a-long-name")
    held = model(1)
    held.name, held.version = name, version
    beat(collector, heartbeat("w1", service="a-long-name", models=[held]))

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/tensors?service=a-long-name")
    chip = page.locator(".models [aria-current]")
    assert chip.inner_text().endswith(version)
    assert chip.evaluate("one => one.scrollWidth <= one.clientWidth")
    assert page.locator("html").evaluate("page => page.scrollWidth") == 390


def test_an_empty_page_says_how_to_send_and_a_bad_choice_is_named(empty_collector):
    assert "tap.watch" in empty_collector.client.get("/tensors").text
    refused = empty_collector.client.get("/tensors?statistic=median")
    assert refused.status_code == 400
    assert "statistic must be one of" in refused.text


def test_anomalous_steps_do_not_make_healthy_figures_look_odd_or_current(page, send):
    steps = [anomaly("h.3", at=NOW - age * SECOND) for age in range(30)]
    for step in steps:
        blamed = type(step.events[0])()
        blamed.CopyFrom(step.events[-1])
        del step.events[:]
        step.events.extend([tensor("h.2", l2norm=1.0, count=100), blamed])
    send(healthy(30), *steps, service="stale")

    page.goto("/tensors?service=stale")
    assert row(page, "h.2").locator(".s0").count() > 20
    assert not {"▲", "▼"} & set(row(page, "h.2").inner_text())
    assert "last healthy window" in page.inner_text("#stale")


def test_a_faults_start_stays_as_the_range_moves_past_it(collector, send):
    def step(age):
        return anomaly("h.3", at=NOW - age * SECOND)

    began = f'First seen <span class="nowrap">{formats.stamp(NOW // 1000 - 100 * 10**6)}</span>'
    send(healthy(110), step(100), step(70), service="lasting")
    assert began in html(collector, service="lasting", range="1m")
    send(step(30), step(0), service="lasting")
    shown = html(collector, service="lasting", range="1m")
    assert began in shown
    assert "in 2 steps of this range" in shown
    send(step(0), service="lasting", worker="w2")
    assert f"{began}, on one of its 2 workers" in html(collector, service="lasting", worker="w2")


@pytest.mark.parametrize(
    ("kind", "name"), [("divergence", "h.2"), ("canary", "h.2"), ("weights", "h.2.mlp.weight")]
)
def test_a_replica_differs_until_it_restarts_or_its_issue_is_resolved(collector, send, kind, name):
    service = f"still-{kind}"
    beat(collector, heartbeat("odd", service=service, models=[model(1)]))
    send(differs(name, age=1500, kind=kind), service=service, worker="odd")
    send(*(differs(f"x.{n}", kind=kind) for n in range(12)), service=service, worker="silent")
    beat(collector, heartbeat("silent", service=service, goodbye=True))
    send(healthy(1505), healthy(5), service=service, worker="odd")
    send(healthy(0), service=service, worker="usual")

    def faults():
        asked = {"service": service, "worker": "odd"}
        return collector.client.get("/api/v1/faults", params=asked).json()["faults"]

    def set_status(status):
        path = f"/api/v1/issues/{fault['issue']}/status"
        collector.client.post(path, json={"status": status}).raise_for_status()

    assert first_bad(html(collector, service=service)) == ["h.2"]
    (fault,) = faults()
    assert (fault["kind"], fault["layer"], fault["workers"]) == (kind, name, ["odd"])
    command = ["tensors", "--url", collector.url, "--service", service, "--worker", "odd"]
    assert f"{name} of gpt2 differs, on odd" in CliRunner().invoke(app, command).stderr

    set_status("resolved")
    assert not first_bad(html(collector, service=service, worker="odd"))
    then = html(collector, service=service, worker="odd", at=fault["first_seen"])
    assert first_bad(then) == ["h.2"]

    set_status("open")
    beat(collector, heartbeat("odd", service=service, started_unix_micro=NOW // 1000 - 60 * 10**6))
    assert not first_bad(html(collector, service=service, worker="odd"))
    assert not faults()


def test_a_difference_of_many_workers_is_marked_on_each(collector, send):
    record, headers = differs("h.2", kind="canary"), {"content-type": "application/x-protobuf"}
    joined = b"".join(batch(record, service="many", worker=f"w{n:03}").data for n in range(110))
    collector.client.post("/v1/logs", content=joined, headers=headers).raise_for_status()
    for worker in ("w000", "w109"):
        send(healthy(0), service="many", worker=worker)
        assert first_bad(html(collector, service="many", worker=worker)) == ["h.2"]


def test_a_bad_layer_is_marked_only_on_its_own_model_and_version(collector, send):
    updated = window(tensor("h.2"), model="draft", version="2", at=NOW)
    send(healthy(5, model="draft"), healthy(0), updated, service="two-models")
    send(differs("h.2", model="draft"), service="two-models")

    assert first_bad(html(collector, service="two-models", model="draft", version="1")) == ["h.2"]
    for other in ({"model": "gpt2"}, {"model": "draft", "version": "2"}):
        assert "differs" not in html(collector, service="two-models", worker="w1", **other)


def test_every_kind_of_mark_keeps_its_row_on_a_map_that_is_cut(collector, send):
    many = [f"h.{n}" for n in range(180)]
    for worker, gains in (("peer", {}), ("own", {"h.174": 5})):
        send(healthy(10, layers=many, gains=gains), service="rows", worker=worker)
    gains = {"h.174": 5, "h.177": 9}
    later = healthy(20, layers=many, gains=gains), healthy(0, layers=many, gains={"h.174": 5})
    send(*later, service="rows", worker="own")
    send(differs("h.170"), differs("h.172", kind="canary"), service="rows", worker="own")

    shown = html(collector, service="rows")
    layers = re.findall("<bdi>(.*?)</bdi>", shown)
    assert layers[-5:] == ["h.155", "h.170", "h.172", "h.174", "h.177"]
    assert first_bad(shown) == ["h.170"]
    assert re.findall(r"differs</span><a [^>]*><bdi>(.*?)<", shown) == ["h.172"]
    assert "14 layers left out" in shown
    assert 'href="#first-bad"' in shown


def test_one_workers_anomalies_leave_the_others_their_peers(collector, send):
    for worker in ("own", "peer-1", "peer-2"):
        send(healthy(20), service="crowded", worker=worker)
    storm = (anomaly("h.3", at=NOW - 15 * SECOND + n) for n in range(200))
    send(*storm, service="crowded", worker="noisy")
    send(*(healthy(10, kind=None) for _ in range(100)), service="crowded", worker="unsampled")

    assert "Against 2 peers" in html(collector, service="crowded", worker="own")


def test_the_picker_offers_every_replica_of_a_busy_fleet(busy_page, busy):
    sound = busy.fleet.sound
    busy_page.goto(f"/tensors?service={sound.service}&worker={sound.id}")
    alike = {
        one.id
        for one in busy.fleet.workers
        if (one.service, one.version) == (sound.service, sound.version)
    }
    offered = busy_page.locator("#replicas option").evaluate_all("all => all.map(o => o.value)")
    assert len(alike) > 200
    assert set(offered) == alike
    with busy_page.expect_navigation():
        busy_page.fill("input[name=worker]", max(alike))
        busy_page.keyboard.press("Enter")
    assert busy_page.inner_text("h1").endswith(max(alike))
