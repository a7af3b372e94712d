import logging
import signal
import socket
import tempfile

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_collector.cli.client import Api
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.receive.listen import reserve
from tensortap_collector.settings import StartupError
from tests.support.certificates import Certificates
from tests.support.collector import running_collector, wait_for
from tests.support.otlp_client import logs_request, send, spans_request
from tests.support.redis_server import RedisServer, free_port

OK = grpc.StatusCode.OK


def failure_to_start(*arguments):
    """In this process, which has already paid for the server's imports."""
    command = ["collector", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", *map(str, arguments)]
    logger = logging.getLogger("tensortap_collector")
    level = logger.level
    try:
        done = CliRunner().invoke(app, command, catch_exceptions=False)
    finally:
        logger.setLevel(level)
    assert (done.exit_code != 0, done.stdout) == (True, "")
    return " ".join(done.stderr.split())


def serving(collector):
    with grpc.insecure_channel(collector.grpc) as channel:
        status = HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status
    return status == HealthCheckResponse.SERVING


def assert_pushes_back(collector, request):
    for over, status in [("grpc", grpc.StatusCode.UNAVAILABLE), ("http", 503)]:
        answer = send(collector, request, over=over)
        assert answer.status == status
        assert answer.retry_seconds > 0


@pytest.mark.parametrize("flag", ["--grpc", "--http"])
def test_a_port_in_use_is_an_error_even_if_its_owner_would_share(flag, tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        message = failure_to_start(flag, address, "--data-dir", tmp_path)
    assert f"{address}: Address already in use. Choose another with {flag}" in message


def test_a_wrong_redis_password_is_an_error_that_does_not_show_it(caplog):
    with RedisServer(tcp=True) as redis:
        redis.client.config_set("requirepass", "right")
        message = failure_to_start("--redis", redis.url.replace("//", "//:hunter2@"))
    assert "password" in message
    assert "hunter2" not in message + caplog.text


def test_an_unknown_option_in_the_redis_url_is_an_error(tmp_path):
    assert "unknown option" in failure_to_start("--redis", f"unix://{tmp_path}/none?timeot=1")


def test_it_refuses_to_export_to_itself(tmp_path):
    port = free_port()
    loop = ["--grpc", f"127.0.0.1:{port}", "--export", f"grpc://localhost:{port}"]
    assert "that is this collector" in failure_to_start(*loop, "--data-dir", tmp_path)


def test_senders_and_probes_are_told_while_redis_is_away_or_full():
    request = spans_request("decode")
    with RedisServer() as redis, running_collector(redis=redis.url) as collector:
        assert serving(collector)
        assert collector.client.get("/readyz").status_code == 200

        redis.kill()
        assert_pushes_back(collector, request)
        assert collector.client.get("/readyz").status_code == 503
        assert collector.client.get("/healthz").status_code == 200
        assert not serving(collector)

        redis.start()
        redis.client.config_set("maxmemory", 1)
        assert_pushes_back(collector, request)
        assert collector.client.get("/readyz").status_code == 503

        redis.client.config_set("maxmemory", 0)
        wait_for(lambda: serving(collector))
        assert send(collector, request).status == OK
        assert collector.api("status")["stored"]["spans"] == 1
        assert collector.stop(signal.SIGINT) == 0
        assert "Traceback" not in collector.output()


def test_a_dead_destination_costs_only_its_own_oldest_data_and_raises_an_issue(sink):
    sink.refuse()
    config = 'retention_bytes = "4MiB"\nbacklog_bytes = "1MiB"'
    export = ["--export", f"grpc://{sink.endpoint}", "--workers", "2"]
    with running_collector(*export, config=config) as collector:
        for number in range(120):
            request = spans_request(str(number), padding=50_000)
            wait_for(lambda request=request: send(collector, request).status == OK)
        (issue,) = wait_for(lambda: collector.api("issues")["issues"])
        assert issue["title"] == f"Export to grpc://{sink.endpoint} is dropping its oldest data"

        sink.accept()
        newest = {str(number) for number in range(110, 120)}
        wait_for(lambda: newest <= {span.name for span in sink.spans})
        wait_for(lambda: not collector.api("status")["destinations"][0]["backlog"])
        (counts,) = collector.api("status")["destinations"]
    assert len(sink.spans) + len(sink.logs) == counts["exported"]
    assert 0 < counts["dropped"] <= 121 - len(sink.spans)


def test_old_batches_are_trimmed():
    with running_collector(env={"TENSORTAP_RETENTION_SECONDS": "1"}) as collector:
        assert send(collector, logs_request("old"), signal=Signal.LOGS).status == OK
        wait_for(lambda: not collector.api("logs")["logs"])
        assert collector.api("status")["stored"]["logs"] == 1


def test_a_restarted_collector_exports_what_a_killed_one_had_in_flight(sink, tmp_path):
    export = ["--export", sink.http_endpoint]
    sink.refuse()
    with running_collector(*export, data_dir=tmp_path) as collector:
        assert send(collector, spans_request("in flight")).status == OK
        sink.wait_for(lambda: sink.requests)
        assert send(collector, spans_request("unread")).status == OK
        collector.stop(signal.SIGKILL)
    sink.accept()
    with running_collector(*export, data_dir=tmp_path, fresh=True) as collector:
        assert collector.api("status")["stored"]["spans"] == 2
        assert send(collector, spans_request("last")).status == OK
        assert collector.stop() == 0  # which finishes the export first
    assert [span.name for span in sink.spans] == ["in flight", "unread", "last"]


def test_an_address_beyond_loopback_is_refused_without_tokens(tmp_path):
    message = failure_to_start("--http", "0.0.0.0:0", "--data-dir", tmp_path)
    assert "needs tokens" in message
    assert not list(tmp_path.iterdir())


def test_a_certificate_with_anothers_key_is_an_error(tmp_path):
    files = Certificates(tmp_path)
    tls = ["--tls-cert-file", files.server_cert, "--tls-key-file", files.client_key]
    assert "PEM certificate and its" in failure_to_start(*tls, "--data-dir", tmp_path)


def test_it_serves_on_unix_sockets_and_takes_over_only_dead_ones():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket.create_server(f"{folder}/http", family=socket.AF_UNIX).close()
        addresses = ["--grpc", f"unix:{folder}/grpc", "--http", f"unix:{folder}/http"]
        with running_collector(*addresses) as collector:
            for address in addresses[1::2]:
                with pytest.raises(StartupError, match="already in use"):
                    reserve(address, "grpc")
            assert send(collector, spans_request("a")).status == OK
            assert Api(collector.http).get("status")["stored"]["spans"] == 1


def test_failures_of_redis_a_destination_and_a_webhook_show_no_secret(sink):
    sink.refuse()
    with RedisServer(tcp=True) as redis, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        redis.client.config_set("requirepass", "hunter2")
        config = f"""
            webhook = "http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}/hunter2?key=hunter2"
            [[export]]
            endpoint = "{sink.http_endpoint}"
            headers = {{ Authorization = "Bearer hunter2" }}
        """
        url = redis.url.replace("//", "//:hunter2@")
        with running_collector(redis=url, config=config) as collector:
            error = logs_request("CUDA out of memory", severity=17)
            assert send(collector, error, signal=Signal.LOGS).status == OK
            wait_for(lambda: "webhook" in collector.output())
            wait_for(lambda: sink.http_endpoint in collector.output())
            shown = [collector.client.get("/api/v1/status").text]
            redis.kill()
            shown += [collector.client.get(p).text for p in ("/api/v1/logs", "/readyz", "/metrics")]
            shown += [send(collector, spans_request("a")).message, collector.output()]
    assert "hunter2" not in "".join(shown)


def test_a_collector_with_its_own_redis_exports_with_nowhere_to_write(sink, tmp_path):
    (tmp_path / "file").touch()
    export, env = ["--export", f"grpc://{sink.endpoint}"], {"XDG_DATA_HOME": str(tmp_path / "file")}
    with RedisServer() as redis, running_collector(*export, redis=redis.url, env=env) as collector:
        assert send(collector, spans_request("kept")).status == OK
        wait_for(lambda: sink.spans)
        assert "Set `backlog_dir`" in collector.output()
        assert collector.stop() == 0
