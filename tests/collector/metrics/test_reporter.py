"""The fleet's metrics, from batches and heartbeats in a real Redis to the text of a scrape."""

import itertools
import time

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from prometheus_client.parser import text_string_to_metric_families

import tensortap as tap
from tensortap_collector.analyze.metrics import SUM, Family
from tensortap_collector.metrics import Reporter
from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_collector.store import Destination, Retention, Store
from tensortap_collector.store.shard import Shard
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Gpu, Layer, Xid
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import (
    START,
    OpenStore,
    anomaly,
    batch,
    error,
    exception,
    facts_of,
    opened,
    span,
    tensor,
    window,
)
from tests.support.heartbeats import heartbeat, model

pytestmark = pytest.mark.anyio

COUNT = "event_duration_seconds_count"
FAILED = Status(code=Status.STATUS_CODE_ERROR, message="boom")


@pytest.fixture
async def api(server):
    async with opened(server.url, Destination(name="jaeger")) as running:
        yield running


class Scrape:
    def __init__(self, text):
        families = text_string_to_metric_families(text.decode())
        self.samples = [sample for family in families for sample in family.samples]

    def rows(self, name, **labels):
        wanted = f"tensortap_{name}"
        return [s for s in self.samples if s.name == wanted and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        return sum(sample.value for sample in self.rows(name, **labels))


async def scrape(store, **options):
    reporter = Reporter(store, **options)
    async with reporter.running():
        return Scrape(await reporter.text())


def lasting(nanoseconds, name="step", **fields):
    made = span(name, **fields)
    made.start_time_unix_nano = START - nanoseconds
    return made


def of(name):
    return {names.MODEL_NAME: name}


async def test_durations_and_failures_count_by_service_model_and_event_and_a_retry_once(api):
    sent = batch(
        lasting(10**6, attributes=of("a")),
        lasting(10**6 + 1, attributes=of("a"), status=FAILED),
        lasting(100 * 10**9, attributes=of("b" * 200)),
        lasting(5, attributes={"prompt": f"{names.MODEL_NAME}\x12"}),
        span("kernel", attributes={names.PROFILE_KIND: "kernel"}),
        window(tensor("h.0")),
        resource=of("usual"),
    )
    for each in (sent, sent, batch(lasting(10**6, attributes=of("a")))):
        await api.add(each)
    await api.send(lasting(1, "load"), service="other")
    found = await scrape(api.store)
    assert {tuple(sorted(s.labels.values())): s.value for s in found.rows(COUNT)} == {
        ("a", "llm", "step"): 3,
        ("b" * 200, "llm", "step"): 1,
        ("llm", "step", "usual"): 1,
        ("", "load", "other"): 1,
    }
    buckets = [
        found("event_duration_seconds_bucket", model="a", le=le)
        for le in ("0.0005", "0.001", "0.0025")
    ]
    assert buckets == [0, 2, 3]
    assert found("event_duration_seconds_sum", model="a") == pytest.approx(0.003000001)
    assert found("event_errors_total") == found("errors_total", model="a", kind="error") == 1
    assert found("destination_items", destination="jaeger", state="backlog") == 8
    assert (await api.get("status"))["index_errors"] == 0


@pytest.mark.parametrize("models", [["a"], ["a", "b"]])
@pytest.mark.parametrize("odd", [span("odd"), span(""), span("odd", status=FAILED)])
@pytest.mark.parametrize("copies", [1, 16])  # many spans are counted in another way
def test_a_span_counts_the_same_whatever_else_its_batch_holds(models, odd, copies):
    spans = [lasting(10**n, attributes=of(name)) for n in range(11) for name in models]
    spans += [lasting(7), lasting(-1), lasting(START - 1)]
    # Twice, so that the second scope adds to rows that have counts.
    together = facts_of(Batch.decode(Signal.TRACES, 2 * batch(odd, *spans * copies).data)).rows
    for name in ("", *models):
        key = (Family.EVENTS, "llm", name, "step")
        alone = [facts_of(batch(each)).rows.get(key) for each in spans]
        assert together[key] == list(map(sum, zip(*filter(None, alone * 2 * copies), strict=True)))


def test_a_span_counts_for_its_own_model_though_its_event_names_another():
    outer = span("outer", attributes=of("big"), events=[exception(attributes=of("draft"))])
    rows = facts_of(batch(span("inner", attributes=of("draft")), outer)).rows
    assert {(row.name, row.model) for row in rows} == {("inner", "draft"), ("outer", "big")}


async def test_a_span_without_a_start_or_that_ends_before_it_adds_no_time(api):
    await api.send(lasting(START), lasting(-5))
    found = await scrape(api.store)
    assert (found(COUNT), found("event_duration_seconds_sum")) == (2, 0)


async def test_a_stock_sdks_threshold_weighs_its_spans(api):
    await api.send(
        span("quarter", trace_state="a=b,ot=rv:1;th:c", status=FAILED),
        span("all", trace_state="ot=th:0"),
        span("all", trace_state="not=th:c,ot=th:zz"),
    )
    found = await scrape(api.store)
    assert (found(COUNT, event="quarter"), found(COUNT, event="all")) == (4, 2)
    assert (found("event_errors_total"), found("event_duration_seconds_sum")) == (4, 6)


@pytest.mark.parametrize("ratio", [0, 0.1])
async def test_the_agents_counts_are_exact_under_sampling_and_in_an_error_storm(api, sink, ratio):
    tap.init(service="llm", endpoint=sink.endpoint, sample_ratio=ratio, heartbeats=False)
    for n in range(900):
        try:
            with tap.event("session", "generate", **of("gpt2")):
                part = tap.begin("op", "decode")
                part.end(time.time_ns() + 2 * 10**9)
                if n % 6:
                    raise ValueError("boom")
        except ValueError:
            pass
    assert tap.flush()
    tap.shutdown()
    assert sum(each.name == "generate" for each in sink.spans) < 900
    await api.add(batch(*sink.spans, resource={"telemetry.sdk.name": "tensortap"}))
    found = await scrape(api.store)
    assert {s.labels["event"]: s.value for s in found.rows(COUNT)} == {
        "generate": 900,
        "decode": 900,
    }
    assert found("event_errors_total", event="generate", model="gpt2") == 750
    assert found("event_errors_total") == found("errors_total") == 750
    slow = [found("event_duration_seconds_bucket", event="decode", le=le) for le in ("1.0", "10.0")]
    assert slow == [0, 900]


async def test_names_that_never_repeat_are_bounded_starve_no_other_service_and_still_count(api):
    numbers = itertools.count()
    for size in (1_200, 50):
        await api.send(*(span(f'request "{next(numbers)}"\n/é') for _ in range(size)))
    await api.send(
        span("x" * 999), span("x" * 1000), error_span := span(status=FAILED), service="calm"
    )
    found = await scrape(api.store)
    assert len(found.rows(COUNT, service="llm")) == 201
    assert (found(COUNT), found(COUNT, service="calm", event=error_span.name)) == (1_253, 1)
    assert [s.value for s in found.rows(COUNT) if len(s.labels["event"]) == 256] == [2]

    crowd = [batch(span(), service=f"s{n}").data for n in range(900)]
    await api.add(Batch.decode(Signal.TRACES, b"".join(crowd)))
    rows = await api.store.series.read()
    counts = [sum(row[:SUM]) for series, row in rows.items() if series.family == Family.EVENTS]
    assert (len(counts), sum(counts)) == (1_000, 2_153)
    assert (await api.get("status"))["index_errors"] == 0


async def test_shards_add_up_and_a_series_is_forgotten_by_all_of_them_or_none(api):
    client = api.store._shards[0].client
    shards = [Shard(client, n, f"tensortap:{{part{n}}}:") for n in range(4)]
    parts = OpenStore(Store(shards, Retention(max_age=600), ()), None)
    for _ in range(12):
        await parts.send(span("busy"), span("idle"))
    for key in await client.keys("tensortap:{part*:series"):
        for field, row in (await client.hgetall(key)).items():
            await client.hset(key, field, bytes(8) + row[8:])  # last added to in 1970
    await parts.send(span("busy"))
    await parts.store.series.trim()
    assert [(s.labels["event"], s.value) for s in (await scrape(parts.store)).rows(COUNT)] == [
        ("busy", 13)
    ]


async def test_a_tensor_issue_has_a_link_until_it_is_muted_and_a_flood_does_not_hide_it(api):
    await api.send(anomaly("h.3.mlp"), window(tensor("h.0")))
    await api.send(
        *(error(at=START + 10**9, attributes={names.FINGERPRINT: f"f{n}"}) for n in range(30))
    )
    found = await scrape(api.store, public_url="https://tap.example")
    assert found("issues", kind="error", status="open") == 30
    assert found("tensor_anomalies_total", model="gpt2", kind="nan") == 1
    assert found("tensor_steps_total", model="gpt2") == 7
    assert len(found.rows("issue_last_seen_timestamp_seconds")) == 21
    (latest,) = found.rows("issue_last_seen_timestamp_seconds", kind="tensor")
    assert (latest.labels["title"], latest.value) == ("nan in h.3.mlp", START / 1e9)
    assert latest.labels["url"] == f"https://tap.example/issues/{latest.labels['issue']}"

    await api.set_status(latest.labels["issue"], "muted")
    found = await scrape(api.store)
    assert found("issues", kind="tensor", status="muted") == 1
    assert not found.rows("issue_last_seen_timestamp_seconds", kind="tensor")


async def test_heartbeats_give_workers_layers_and_the_gpus_of_most_concern_each_once(api):
    gpus = [Gpu(uuid=f"g{n}", model="H100", temperature_celsius=60) for n in range(600)]
    gpus.append(Gpu(uuid="bad", model="H100", xids=[Xid(code=79, time_unix_micro=5 * 10**6)]))
    for name, rms in (("w1", 1), ("w2", 8), ("w3", float("nan"))):
        watched = model(layers=[Layer(name="h.0", rms=[100, rms])])
        beat = heartbeat(name, gpus=gpus, models=[watched], dropped=2)
        await api.store.fleet.heartbeats.add(
            Worker(id=name, service="llm"), beat, interval=10_000, collector="c"
        )
    found = await scrape(api.store)
    assert found("workers", state="live") == found("model_workers", model="gpt2") == 3
    assert [found("tensor_rms", replica=which) for which in ("lowest", "highest")] == [1, 8]
    assert (found("gpus"), len(found.rows("gpu_temperature_celsius"))) == (601, 499)
    assert found("gpu_last_xid_timestamp_seconds", gpu="bad", xid="79") == 5
    assert found("worker_dropped_records") == 6


async def test_each_xid_shows_on_its_gpu_after_its_worker_has_ended(api):
    xids = [Xid(code=79, time_unix_micro=5 * 10**6), Xid(code=154, time_unix_micro=6 * 10**6)]
    ended = heartbeat("w1", gpus=[Gpu(uuid="sound"), Gpu(uuid="bad", xids=xids)], goodbye=True)
    for name, beat in (("w1", ended), ("w2", heartbeat("w2", gpus=[Gpu(uuid="bad")]))):
        await api.store.fleet.heartbeats.add(
            Worker(id=name, service="llm"), beat, interval=10_000, collector="c"
        )
    found = await scrape(api.store)
    rows = found.rows("gpu_last_xid_timestamp_seconds")
    assert sorted((row.labels["gpu"], row.labels["xid"], row.value) for row in rows) == [
        ("bad", "154", 6),
        ("bad", "79", 5),
    ]


async def test_one_collector_reports_until_it_stops_and_none_while_redis_is_away(api, server):
    await api.send(span())
    first = Reporter(api.store)
    async with first.running():
        assert Scrape(await first.text())(COUNT) == 1
        assert [(s.name, s.value) for s in (await scrape(api.store)).samples] == [
            ("tensortap_fleet_reporter", 0)
        ]
    assert (await scrape(api.store))(COUNT) == 1
    server.kill()
    assert [sample.value for sample in (await scrape(api.store)).samples] == [0]
