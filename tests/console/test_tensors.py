import time

import pytest

from tensortap_collector.query.shapes import timestamp
from tensortap_proto import attributes as names
from tests.support.batches import SECOND, anomaly, error, tensor, window
from tests.support.heartbeats import beat, heartbeat, model

NOW = time.time_ns()
LAYERS = ["h.0", "h.1", "h.2", "h.3", "h.4"]


def healthy(age, *, gains=None, layers=LAYERS, batch=1, traffic=1, kind="decode"):
    """Ten seconds in which each layer's typical rms is 1, or its gain. `traffic` moves totals."""
    levels = dict.fromkeys(layers, 1) | (gains or {})
    measured = (
        tensor(name, typical_rms=rms, l2norm=rms * traffic * 10.0 * batch**0.5, count=700 * batch)
        for name, rms in levels.items()
    )
    span = window(*measured, at=NOW - age * SECOND, step_kind=kind)
    span.start_time_unix_nano = span.end_time_unix_nano - 10 * SECOND
    return span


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
