"""The Compose stack: its files agree, and its Redis and collector work together."""

import json
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from tensortap_collector.otlp.batch import Signal
from tests.deploy.stage import DEPLOY, PATH, Stage, tool
from tests.support.collector import clean_environment, wait_for
from tests.support.otlp_client import send
from tests.support.otlp_sink import Sink
from tests.support.redis_server import RedisServer

# In place of the demo's worker, which takes many seconds to import PyTorch.
FAILING_WORKER = """
import tensortap as tap
tap.init()
with tap.event("session", "request"):
    tap.logger("server").error("no such token")
"""


@pytest.fixture(scope="module")
def services():
    arguments = ("-f", DEPLOY / "compose" / "compose.yaml", "config", "--format=json")
    env = clean_environment(DEMO_MODEL="random", DEMO_HEALTHY_REQUESTS="0")
    return json.loads(tool("docker-compose", *arguments, env=env).stdout)["services"]


def binds(service):
    """The checkout's paths, by where the container sees them."""
    volumes = service.get("volumes", ())
    return {each["target"]: Path(each["source"]) for each in volumes if each["type"] == "bind"}


def enter(stage, service):
    for volume in service["volumes"]:
        target = Path(volume["target"])
        if volume["type"] == "bind":
            stage.mount(str(target.parent), {target.name: Path(volume["source"]).read_text()})
        else:
            stage.mount(str(target))
    command = [*(service.get("entrypoint") or ["tensortap"]), *service["command"]]
    return command, service.get("environment")


def test_ports_stay_on_loopback_and_everything_that_is_named_exists(services):
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(path.exists() for path in binds(service).values())
        if build := service.get("build"):
            dockerfile = Path(build["context"], build["dockerfile"]).read_text()
            assert f" AS {build['target']}\n" in dockerfile
        else:
            assert service["image"].rpartition(":")[2].lstrip("v")[0].isdigit()


def test_grafana_finds_its_dashboards_and_data_sources(services):
    mounted = binds(services["grafana"])
    documents = [
        yaml.safe_load(path.read_text())
        for path in mounted["/etc/grafana/provisioning"].glob("*/*.y*ml")
    ]
    (provider,) = [each for document in documents for each in document.get("providers", ())]
    assert list(mounted[provider["options"]["path"]].glob("*.json"))
    sources = [each for document in documents for each in document.get("datasources", ())]
    assert {source["uid"]: urlsplit(source["url"]).netloc for source in sources} == {
        "prometheus": "prometheus:9090",
        "loki": "loki:3100",
        "jaeger": "jaeger:16686",
    }
    assert {source["uid"] for source in sources} <= services.keys()


def test_prometheus_accepts_its_configuration_and_loads_the_alerts(services):
    config = binds(services["prometheus"])["/etc/prometheus"] / "prometheus.yml"
    assert "rules found" in tool("promtool", "check", "config", config).stdout


def test_a_workers_error_becomes_an_issue_and_each_signal_reaches_its_back_end(services):
    (config,) = binds(services["collector"]).values()
    # On loopback the collector would start without it.
    assert tomllib.loads(config.read_text())["insecure"]

    redis = RedisServer(*services["redis"]["command"][1:], tcp=True)
    with redis, Sink() as jaeger, Sink() as loki, Sink() as prometheus:
        peers = {
            "redis:6379": urlsplit(redis.url).netloc,
            "jaeger:4317": jaeger.endpoint,
            "loki:3100": urlsplit(loki.http_endpoint).netloc,
            "prometheus:9090": urlsplit(prometheus.http_endpoint).netloc,
        }
        with Stage(peers) as stage:
            collector = stage.serve(*enter(stage, services["collector"]))
            assert stage.probe(services["collector"]["healthcheck"]["test"][1:])

            metrics = Signal.METRICS.request_type()
            metric = metrics.resource_metrics.add().scope_metrics.add().metrics.add(name="queue")
            metric.gauge.data_points.add(as_int=3)
            prometheus.refuse()  # a Sink cannot decode metrics, but it notes the attempt
            send(collector, metrics, signal=Signal.METRICS)
            prometheus.wait_for(lambda: prometheus.requests)

            worker = stage.enter_context(Stage({"collector:4317": collector.grpc}))
            _, env = enter(worker, services["worker-3"])
            worker.start(["python", "-c", FAILING_WORKER], env)
            wait_for(lambda: collector.api("issues", kind="error")["issues"])
            assert collector.api("workers", service="llm", worker="worker-3")["workers"]
            jaeger.wait_for(lambda: jaeger.named("request"))
            loki.wait_for(lambda: loki.logs)

    assert {request.signal for request in jaeger.requests} == {"traces"}
    assert {request.path for request in loki.requests} == {"/otlp/v1/logs"}
    assert {request.path for request in prometheus.requests} == {"/api/v1/otlp/v1/metrics"}


def test_a_demo_worker_is_the_containers_process_and_gets_its_fault_and_then_requests(services):
    with Stage({"collector:4317": "127.0.0.1:0"}) as stage:
        command, env = enter(stage, services["worker-3"])
        python = stage.mount("/stand-in", {"python": '#!/bin/sh\necho $$ "$@"; head -n 2'})
        (python / "python").chmod(0o755)
        process, log = stage.start(command, env | {"PATH": f"/stand-in:{PATH}"})
        assert process.wait(60) == 0
        started, fault, request = log.read_text().splitlines()[:3]
    assert started == f"{process.pid} -m tensortap.demo_worker random"
    assert json.loads(fault) == {"fault": "tokenizer"}
    assert json.loads(request).keys() == {"id", "prompt"}
