"""The chart and the GPU pod: valid for Kubernetes, and a working path when their processes run."""

import ssl
import tomllib

import httpx
import kubernetes_validate
import pytest
import yaml

from tensortap_proto import __version__
from tests.deploy.pods import CHART, IMAGE, PLAINTEXT, Pod, contents, helm_template, render
from tests.deploy.stage import DEPLOY, Stage, tool
from tests.support.certificates import Certificates
from tests.support.collector import wait_for
from tests.support.redis_server import RedisServer

GPU_WORKER = yaml.safe_load((DEPLOY / "kubernetes" / "gpu-worker.yaml").read_text())
TOKENS = {f"{name}-token": f"{name}-secret\n" for name in ("ingest", "read", "admin")}
FIELDS = {
    "metadata.name": "llm-7d9f-x2",
    "metadata.namespace": "inference",
    "metadata.uid": "6f1c",
    "spec.nodeName": "gpu-node-7",
}
EVERYTHING = {
    "tls": {"secret": "certificate", "mutual": True},
    "autoscaling": {"enabled": True},
    "ingress": {"host": "tensortap.example.com", "className": "nginx", "tlsSecret": "public"},
    "networkPolicy": {"senders": [], "readers": [], "egress": [{"ports": [{"port": 6379}]}]},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "podLabels": {"team": "inference"},
    "podAnnotations": {"owner": "platform"},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "high",
    "extraEnv": [{"name": "TENSORTAP_HEARTBEAT_SECONDS", "value": "5"}],
    "extraVolumes": [{"name": "more", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/etc/more"}],
}
CRASHING_SERVER = """
import logging, os, signal
logging.error("out of KV cache blocks")
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(scope="module")
def everything():
    return render(**EVERYTHING)


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


def tls_secret(made):
    paths = {"tls.crt": made.server_cert, "tls.key": made.server_key, "ca.crt": made.ca}
    return {key: path.read_text() for key, path in paths.items()}


def collector_pod(release, redis, **secrets):
    secrets |= contents(release["Secret"]) | {"tensortap": TOKENS | {"redis-url": redis.url}}
    pod = Pod(release["Deployment"], secrets=secrets)
    return pod, pod.spec["containers"][0]


def test_the_chart_passes_lint_and_names_this_version():
    tool("helm", "lint", "--strict", CHART, "--set=image.repository=tensortap,tls.secret=mine")
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_every_object_fits_the_schemas_of_kubernetes(default, everything):
    assert everything.keys() - default.keys() == {
        "HorizontalPodAutoscaler",
        "Ingress",
        "PodMonitor",
    }
    for kind, document in everything.items():
        if kind != "PodMonitor":  # the Prometheus Operator's own kind
            kubernetes_validate.validate(document, "1.27", strict=True)
    for document in default.values():
        kubernetes_validate.validate(document, "1.37", strict=True)
    kubernetes_validate.validate(GPU_WORKER, "1.29", strict=True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "build deploy/Dockerfile"),
        ({"replica": 3}, "replica"),
        ({"config": {"read_token": "x"}}, "config.read_token"),
        ({"config": {"workers": 2}, "configSecret": "mine"}, "give only one"),
        ({"tls": {}}, "set tls.secret, or choose that with tls.allowPlaintext"),
        ({"tls": {"secret": "mine"}, "ingress": {"host": "a.example"}}, "set ingress.tlsSecret"),
        ({"tls": {"mutual": True}}, "tls.mutual needs tls.secret"),
        ({"autoscaling": {"enabled": True, "minReplicas": 11}}, "is above"),
        ({"autoscaling": {"enabled": True}, "resources": {"requests": None}}, "requests.cpu"),
    ],
)
def test_a_mistake_in_the_values_is_named_before_anything_is_installed(values, message):
    result = helm_template(IMAGE | PLAINTEXT | values, check=False)
    assert result.returncode
    assert message in result.stderr


def test_the_objects_select_the_collectors_and_leave_their_number_to_the_autoscaler(everything):
    deployment = everything["Deployment"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    for selector in (
        deployment["spec"]["selector"]["matchLabels"],
        everything["Service"]["spec"]["selector"],
        everything["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        everything["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
        everything["PodMonitor"]["spec"]["selector"]["matchLabels"],
    ):
        assert selector
        assert selector.items() <= labels.items()
    target = everything["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]


def test_the_network_policy_admits_the_gpu_pod_and_an_empty_list_admits_nobody(default, everything):
    senders = default["NetworkPolicy"]["spec"]["ingress"][0]
    labels = GPU_WORKER["spec"]["template"]["metadata"]["labels"]
    assert senders["from"][0]["podSelector"]["matchLabels"].items() <= labels.items()
    assert {"port": 4317} in senders["ports"]

    closed = everything["NetworkPolicy"]["spec"]
    assert closed["policyTypes"] == ["Ingress", "Egress"]
    assert "ingress" not in closed
    assert {port["port"] for rule in closed["egress"] for port in rule["ports"]} == {53, 6379}


def test_a_new_config_restarts_the_pods_and_links_lead_to_the_ingress(default, everything):
    config = tomllib.loads(contents(everything["Secret"])["tensortap-config"]["collector.toml"])
    assert config == {"public_url": "https://tensortap.example.com"}
    checksums = {
        release["Deployment"]["spec"]["template"]["metadata"]["annotations"]["checksum/config"]
        for release in (default, everything)
    }
    assert len(checksums) == 2


def test_a_config_secret_replaces_the_charts_own():
    release = render(configSecret="mine")
    volumes = release["Deployment"]["spec"]["template"]["spec"]["volumes"]
    assert "Secret" not in release
    assert volumes[0]["secret"]["secretName"] == "mine"


def test_no_container_has_privileges(default):
    for deployment in (default["Deployment"], GPU_WORKER):
        pod = deployment["spec"]["template"]["spec"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert not pod["automountServiceAccountToken"]
        for container in (*pod["containers"], *pod.get("initContainers", ())):
            assert not container["securityContext"]["allowPrivilegeEscalation"]
            assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_a_killed_workers_error_passes_its_sidecar_and_names_its_pod_and_node(
    redis, sink, tmp_path
):
    destination = {"endpoint": "grpc://jaeger:4317", "headers": {"x-tenant": 'a "b"'}}
    # Helm reads every number as a float.
    numbers = {"retention_bytes": 1 << 30, "retention_seconds": 3600}
    release = render(config={"export": [destination], **numbers}, tls={"secret": "certificate"})
    service = release["Service"]
    upstream = "{name}.{namespace}.svc:{port}".format(
        **service["metadata"], port=service["spec"]["ports"][0]["port"]
    )
    made = Certificates(tmp_path)
    files, tls = tls_secret(made), made.client_context()
    pod, container = collector_pod(release, redis, certificate=files)
    gpu_pod = Pod(GPU_WORKER, secrets={"tensortap": TOKENS | files}, fields=FIELDS)
    (sidecar,), (server,) = gpu_pod.spec["initContainers"], gpu_pod.spec["containers"]
    assert sidecar["restartPolicy"] == "Always"

    with Stage({"jaeger:4317": sink.endpoint}) as stage:
        collector = stage.serve(*pod.enter(stage, container), token="read-secret", tls=tls)
        with httpx.Client(base_url=collector.url, verify=tls, trust_env=False) as kubelet:
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                assert kubelet.get(container[probe]["httpGet"]["path"]).status_code == 200
            assert kubelet.post("/v1/traces").status_code == 401

        beside = stage.enter_context(Stage({upstream: collector.grpc}))
        relay = beside.serve(*gpu_pod.enter(beside, sidecar))
        assert beside.probe(sidecar["startupProbe"]["exec"]["command"])

        inside = stage.enter_context(Stage({"127.0.0.1:4317": relay.grpc}))
        (inside.folder / "serve.py").write_text(CRASHING_SERVER)
        inside.start(*gpu_pod.enter(inside, server))

        wait_for(lambda: collector.api("logs", text="KV cache")["logs"])
        (worker,) = collector.api("workers", service="llm")["workers"]
        assert (worker["pod"], worker["host"]) == ("llm-7d9f-x2", "gpu-node-7")
        sink.wait_for(lambda: sink.logs)
        assert "inference" in {resource.get("k8s.namespace.name") for resource in sink.resources}
        assert sink.requests[0].headers["x-tenant"] == 'a "b"'

        spools = (beside.move("/var/spool/tensortap"), inside.move("/var/spool/tensortap"))
        assert spools[0] == spools[1]
        assert relay.stop() == 0
        assert not beside.probe(sidecar["livenessProbe"]["exec"]["command"])


def test_with_mutual_tls_the_collector_wants_a_certificate_and_the_probes_need_none(
    everything, redis, tmp_path
):
    made = Certificates(tmp_path)
    pod, container = collector_pod(everything, redis, certificate=tls_secret(made))
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[probe]["tcpSocket"] == {"port": "http"}

    with Stage({}) as stage:
        tls = made.client_context(mutual=True)
        collector = stage.serve(*pod.enter(stage, container), token="read-secret", tls=tls)
        assert collector.metric("tensortap_ready") == 1
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            httpx.get(f"{collector.url}/healthz", verify=made.client_context(), trust_env=False)


def test_with_tls_alone_the_probes_speak_https():
    pod = render(tls={"secret": "certificate"})["Deployment"]["spec"]["template"]["spec"]
    assert pod["containers"][0]["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
