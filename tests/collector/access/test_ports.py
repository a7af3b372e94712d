"""Tokens and TLS on a real collector's two ports, and the command line as their client."""

import json
import shutil
import ssl

import grpc
import httpx
import pytest
from google.rpc import status_pb2
from grpc import StatusCode
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tests.support.certificates import Certificates
from tests.support.collector import running_collector
from tests.support.heartbeats import heartbeat
from tests.support.otlp_client import spans_request

EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
BEAT = "/tensortap.fleet.v1.Fleet/Beat"
HEALTH = "/grpc.health.v1.Health/Check"
PROTOBUF = {"content-type": "application/x-protobuf"}


def bearer(token):
    return {"authorization": f"Bearer {token}-secret"} if token else {}


def call(collector, credentials, method, message=None, *, token=None):
    options = [("grpc.use_local_subchannel_pool", 1)]  # a new connection each time
    if credentials:
        channel = grpc.secure_channel(collector.grpc, credentials, options)
    else:
        channel = grpc.insecure_channel(collector.grpc, options)
    payload = message.SerializeToString() if message else b""
    with channel:
        try:
            channel.unary_unary(method)(payload, metadata=[*bearer(token).items()], timeout=30)
        except grpc.RpcError as error:
            return error.code()
    return StatusCode.OK


@pytest.fixture
def client(guarded, certificates):
    tls = certificates.client_context(mutual=True)
    with httpx.Client(base_url=guarded.url, verify=tls, trust_env=False, timeout=30) as client:
        yield client


@pytest.mark.parametrize(
    ("token", "code", "status"),
    [
        (None, StatusCode.UNAUTHENTICATED, 401),
        ("wrong", StatusCode.UNAUTHENTICATED, 401),
        ("read", StatusCode.PERMISSION_DENIED, 403),
        ("ingest", StatusCode.OK, 200),
        ("next-ingest", StatusCode.OK, 200),
        ("admin", StatusCode.OK, 200),
    ],
)
def test_sending_needs_an_ingest_token(guarded, certificates, client, token, code, status):
    credentials = certificates.channel_credentials(mutual=True)
    before = guarded.api("status")["stored"]["spans"]
    assert call(guarded, credentials, EXPORT, spans_request("a"), token=token) == code
    assert call(guarded, credentials, BEAT, heartbeat(), token=token) == code
    for path, message in [("traces", spans_request("b")), ("heartbeat", heartbeat())]:
        body = message.SerializeToString()
        answer = client.post(f"/v1/{path}", content=body, headers=PROTOBUF | bearer(token))
        assert answer.status_code == status
        if status != 200:
            assert "ingest token" in status_pb2.Status.FromString(answer.content).message
    assert guarded.api("status")["stored"]["spans"] - before == (2 if status == 200 else 0)


@pytest.mark.parametrize(
    ("token", "reading", "changing"),
    [(None, 401, 401), ("ingest", 403, 403), ("read", 200, 403), ("admin", 200, 404)],
)
def test_reading_and_changing_need_their_own_tokens(client, token, reading, changing):
    for path in ("/api/v1/status", "/api/v1/logs", "/api/v1/settings", "/metrics"):
        assert client.get(path, headers=bearer(token)).status_code == reading
    resolve = f"/api/v1/issues/{'0' * 16}/status"
    answer = client.post(resolve, json={"status": "resolved"}, headers=bearer(token))
    assert answer.status_code == changing
    assert "secret" not in answer.json()["error"]
    assert (answer.headers.get("www-authenticate") == "Bearer") == (changing == 401)


def test_probes_need_no_token(guarded, certificates, client):
    assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    assert call(guarded, certificates.channel_credentials(mutual=True), HEALTH) == StatusCode.OK


def test_denials_are_all_counted_but_seldom_logged(guarded, client):
    labels = {"transport": "http", "reason": "unauthenticated"}
    before = guarded.metric("tensortap_access_denials_total", **labels)
    logged = guarded.output().count("Denied")
    for _ in range(5):
        client.get("/api/v1/status", headers=bearer("wrong"))
    assert guarded.metric("tensortap_access_denials_total", **labels) == before + 5
    assert 1 <= guarded.output().count("Denied") <= logged + 1


def test_mutual_tls_turns_away_all_but_its_authoritys_clients(guarded, certificates, tmp_path):
    stranger = Certificates(tmp_path)
    stranger.ca = certificates.ca
    plain = guarded.url.replace("https", "http")
    for url, tls, credentials in [
        (plain, False, None),
        (guarded.url, certificates.client_context(), certificates.channel_credentials()),
        (
            guarded.url,
            stranger.client_context(mutual=True),
            stranger.channel_credentials(mutual=True),
        ),
    ]:
        assert call(guarded, credentials, HEALTH) == StatusCode.UNAVAILABLE
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            httpx.get(f"{url}/healthz", verify=tls, trust_env=False, timeout=30)


def test_renewed_certificates_are_served_without_a_restart(tmp_path):
    served, new = Certificates(tmp_path / "served"), Certificates(tmp_path / "new")
    env = served.server_environment()
    with running_collector(env=env, tls=served.client_context()) as collector:

        def serves(certificates):
            tls = certificates.client_context()
            answer = httpx.get(f"{collector.url}/healthz", verify=tls, trust_env=False, timeout=30)
            code = call(collector, certificates.channel_credentials(), HEALTH)
            return answer.is_success and code == StatusCode.OK

        assert serves(served)
        shutil.copy(new.server_cert, served.server_cert)
        assert serves(served)  # since the key is still the old one
        shutil.copy(new.server_key, served.server_key)
        assert serves(new)
        assert "Keeping the earlier TLS certificates" in collector.output()


@pytest.fixture
def tensortap(guarded, certificates):
    def run(*arguments, **changes):
        variables = {
            "URL": guarded.url,
            "TOKEN": "read-secret",
            "TOKEN_FILE": None,
            "CA_FILE": certificates.ca,
            "CERT_FILE": certificates.client_cert,
            "KEY_FILE": certificates.client_key,
        } | changes
        env = {f"TENSORTAP_{name}": value and str(value) for name, value in variables.items()}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=env)
        assert "secret" not in result.output
        return result

    return run


def test_commands_take_credentials_from_variables_or_options(tensortap, certificates, tmp_path):
    assert "stored" in json.loads(tensortap("status", "--json").stdout)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfread-secret\r\n")
    options = ["--token-file", tmp_path / "token", "--ca-file", certificates.ca]
    result = tensortap("issues", "--json", *options, TOKEN="wrong", CA_FILE=None)
    assert "issues" in json.loads(result.stdout)


@pytest.mark.parametrize(
    ("changes", "status", "advice"),
    [
        ({"TOKEN": None}, 5, "Set TENSORTAP_TOKEN"),
        ({"TOKEN": "wrong-secret"}, 5, "not valid"),
        ({"TOKEN": "ingest-secret"}, 5, "needs the read token"),
        ({"TOKEN": "a-secret\nb"}, 2, "printable ASCII"),
        ({"TOKEN_FILE": "read-secret"}, 2, "cannot read the file"),
        ({"CA_FILE": None}, 3, "--ca-file"),
        ({"CA_FILE": __file__}, 2, "PEM"),
        ({"CERT_FILE": None, "KEY_FILE": None}, 3, "--cert-file"),
        ({"KEY_FILE": None}, 2, "--key-file"),
    ],
)
def test_a_command_says_which_credential_is_wrong(tensortap, changes, status, advice):
    result = tensortap("status", **changes)
    assert (result.exit_code, advice in result.output) == (status, True), result.output


def test_a_command_suggests_https_and_never_ignores_a_certificate(tensortap, guarded):
    plain = f"http://{guarded.http}"
    assert "certificates need" in tensortap("status", URL=plain).output
    bare = {"CA_FILE": None, "CERT_FILE": None, "KEY_FILE": None}
    assert "need https://" in tensortap("status", URL=plain, **bare).output


def test_a_command_that_changes_something_needs_the_admin_token(tensortap):
    assert "admin token" in tensortap("resolve", "0" * 16).output
    assert tensortap("resolve", "0" * 16, TOKEN="admin-secret").exit_code == 4


def test_export_takes_the_read_token_and_import_always_asks_for_the_admins(tensortap, tmp_path):
    assert tensortap("export", "-o", str(tmp_path / "all.jsonl")).exit_code == 0
    file = tmp_path / "one.jsonl"
    file.write_text('{"resourceLogs":[{"scopeLogs":[{"logRecords":[{"severityNumber":9}]}]}]}')
    for changes in ({"TOKEN": None}, {"TOKEN": "wrong"}, {}):
        denied = tensortap("import", str(file), **changes)
        assert (denied.exit_code, "needs the admin token" in denied.output) == (5, True)
    assert tensortap("import", str(file), TOKEN="admin-secret").exit_code == 0
