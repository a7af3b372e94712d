"""The dashboards and rules of deploy/, in a real Prometheus that scrapes two collectors."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tensortap_collector.analyze.paces import Pace, PaceMemory
from tensortap_collector.otlp.batch import Signal
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Gpu, GpuReading, Layer, Xid
from tests.support.batches import anomaly, batch, opened, span, tensor, window
from tests.support.collector import running_collector, wait_for
from tests.support.heartbeats import beat, heartbeat, model
from tests.support.otlp_client import send
from tests.support.otlp_sink import Sink
from tests.support.redis_server import RedisServer, free_port

ROOT = Path(__file__).parents[3]
RULES = ROOT / "deploy/prometheus/alerts.yml"
DASHBOARDS = sorted((ROOT / "deploy/grafana/dashboards").glob("*.json"))
VARIABLES = {"$service": ".*", "$model": ".*", "$__rate_interval": "1m"}
ROUNDS = 3


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"{tool} is not on PATH")


@contextlib.contextmanager
def prometheus(folder, targets):
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "tensortap", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            with httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client:
                yield client
        finally:
            process.kill()


def evaluate(client, query):
    for name, value in VARIABLES.items():
        query = query.replace(name, value)
    try:
        answer = client.get("query", params={"query": query})
    except httpx.TransportError:  # it is still starting
        return []
    assert answer.status_code in (200, 503), f"{query}: {answer.text}"
    return answer.json()["data"]["result"] if answer.is_success else []


def total(client, name):
    return sum(float(row["value"][1]) for row in evaluate(client, f"sum({name})"))


def work(collector, worker):
    now = time.time_ns()
    labels = {names.MODEL_NAME: "gpt2"}
    failed = Status(code=Status.STATUS_CODE_ERROR, message="boom")
    spans = [span(at=now, attributes=labels), span(at=now, attributes=labels, status=failed)]
    spans += [window(tensor("h.0"), at=now), anomaly("h.3", at=now)]
    send(collector, batch(*spans, worker=worker).request, signal=Signal.TRACES)
    gpu = Gpu(uuid=f"GPU-{worker}", model="H100", temperature_celsius=60, ecc_corrected=0)
    gpu.memory_used_bytes, gpu.memory_total_bytes, gpu.ecc_uncorrected = 1, 2, 1
    gpu.xids.append(Xid(code=79, time_unix_micro=now // 1000))
    gpu.readings.add(**{field.name: 100 for field in GpuReading.DESCRIPTOR.fields})
    watched = model(layers=[Layer(name="h.0", rms=[1])])
    beat(collector, heartbeat(worker, gpus=[gpu], models=[watched]))


async def store_a_pace(url):
    """The detector would need half a minute of steps to find one."""
    memory = PaceMemory(paces=[Pace("llm", "w0", "w0", "gpt2", "1", 1.02, 1, None)])
    async with opened(url) as running:
        await running.store.fleet.paces.write(memory, expires=2**50)


def queries():
    for path in DASHBOARDS:
        dashboard = json.loads(path.read_text())
        for panel in dashboard["panels"]:
            if panel["datasource"]["type"] == "prometheus":
                yield from (target["expr"] for target in panel["targets"])
        for variable in dashboard["templating"]["list"][1:]:
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            yield f"count by ({label}) ({selector}) unless on ({label}) vector(0)"


@needs("prometheus")
def test_every_query_has_data_alerts_link_to_the_issue_and_totals_are_not_multiplied(tmp_path):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        # First, since it waits 5 s before it scrapes.
        client = stack.enter_context(prometheus(tmp_path, addresses))
        redis, sink = stack.enter_context(RedisServer()), stack.enter_context(Sink())
        options = {"redis": redis.url, "config": 'public_url = "https://tap.example"'}
        asyncio.run(store_a_pace(redis.url))
        collectors = []
        for address, workers in zip(addresses, "21", strict=True):
            arguments = ("--http", address, "--workers", workers, "--export", sink.http_endpoint)
            collectors.append(stack.enter_context(running_collector(*arguments, **options)))
            assert collectors[0].metric("tensortap_fleet_reporter") == 1
        for done in range(1, ROUNDS + 1):
            for number, collector in enumerate(collectors):
                work(collector, f"w{number}")
            stored = 8 * done
            wait_for(lambda n=stored: total(client, "tensortap_stored_items_total") == n)

        wait_for(lambda: total(client, "tensortap_event_duration_seconds_count") == 4 * ROUNDS)
        wait_for(lambda: total(client, "tensortap_ready") == 3)
        assert total(client, "tensortap_workers") == total(client, "tensortap_issues") == 2
        (reporter,) = evaluate(client, "tensortap_fleet_reporter == 1")
        assert "process" not in reporter["metric"]

        assert len(DASHBOARDS) == 4
        for query in queries():
            with contextlib.suppress(TimeoutError):
                wait_for(lambda query=query: evaluate(client, query), timeout=10)
            assert evaluate(client, query), query

        expected = {"TensortapTensorAnomaly", "TensortapGpuXid", "TensortapGpuUncorrectedEcc"}
        firing = 'ALERTS{alertstate="firing"}'
        wait_for(
            lambda: {row["metric"]["alertname"] for row in evaluate(client, firing)} == expected
        )
        groups = client.get("rules").json()["data"]["groups"]
        rules = {rule["name"]: rule for group in groups for rule in group["rules"]}
        assert {rule["health"] for rule in rules.values()} == {"ok"}
        (issue,) = collectors[1].api("issues", kind="tensor")["issues"]
        (alert,) = rules["TensortapTensorAnomaly"]["alerts"]
        assert alert["annotations"]["url"] == f"https://tap.example/issues/{issue['id']}"

        served = set(client.get("label/__name__/values").json()["data"])
        page = (ROOT / "docs/reference/metrics.md").read_text()
        assert set(re.findall(r"tensortap_\w+", RULES.read_text())) <= served
        assert [name for name in rules if f"`{name}`" not in page] == []
        families = {
            re.sub("_(bucket|count|sum)$", "", n) for n in served if n.startswith("tensortap")
        }
        assert [name for name in families if f"`{name}`" not in page] == []

        if shutil.which("promtool"):
            text = collectors[0].client.get("/metrics").content
            subprocess.run(["promtool", "check", "metrics"], input=text, check=True, timeout=60)


@needs("promtool")
@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "rules", "--lint-fatal", RULES],
        ["test", "rules", Path(__file__).with_name("alerts_test.yml")],
    ],
    ids=["valid", "fire_when_they_should"],
)
def test_promtool_finds_the_rules(arguments):
    subprocess.run(["promtool", *arguments], check=True, timeout=60)
