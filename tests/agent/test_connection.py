"""TLS, endpoints, requested delays, and receivers that come and go."""

import base64
import contextlib
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from email.utils import formatdate
from urllib.parse import urlsplit

import grpc
import pytest

import tensortap as tap
from tensortap._delivery.connection import _proxy_for
from tensortap._delivery.destination import read_destination
from tensortap._delivery.transport import Client, NetworkTransport
from tensortap_proto import otlp
from tests.support.otlp_sink import Sink

both_protocols = pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])


@pytest.fixture
def start(monkeypatch):
    """Starts an agent with these OTEL_EXPORTER_OTLP_ variables."""

    def start(**options):
        for name, value in options.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(value))
        tap.init()

    yield start
    tap.shutdown(0.5)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with a self-signed NAME.crt and its NAME.key for a server and for a client."""
    folder = tmp_path_factory.mktemp("pem")
    for name in ("server", "client"):
        command = (
            "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -addext subjectAltName=IP:127.0.0.1 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


class Front(socketserver.ThreadingTCPServer):
    """Passes connections on to a sink, and ends TLS if given a context. Its port stays reserved
    while it is down, and refuses connections until `up`."""

    daemon_threads = True

    def __init__(self, sink, protocol, context=None):
        super().__init__(("127.0.0.1", 0), None, bind_and_activate=False)
        self.server_bind()
        self.address = f"127.0.0.1:{self.server_address[1]}"
        endpoint = f"//{sink.endpoint}" if protocol == "grpc" else sink.http_endpoint
        self._sink, self._context = ("127.0.0.1", urlsplit(endpoint).port), context
        self._connections = []

    @contextlib.contextmanager
    def up(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def finish_request(self, client, address):
        with contextlib.suppress(OSError), socket.create_connection(self._sink) as sink:
            if self._context:
                client = self._context.wrap_socket(client, server_side=True)
            self._connections += client, sink
            threading.Thread(target=self._copy, args=(sink, client), daemon=True).start()
            self._copy(client, sink)

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)


@contextlib.contextmanager
def tls_sink(protocol, pem, *, mutual):
    """Yield a sink and its address."""
    if protocol == "grpc":
        pair = (pem / "server.key").read_bytes(), (pem / "server.crt").read_bytes()
        clients = (pem / "client.crt").read_bytes() if mutual else None
        with Sink(credentials=grpc.ssl_server_credentials([pair], clients, mutual)) as sink:
            yield sink, sink.endpoint
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem / "server.crt", pem / "server.key")
    if mutual:
        context.load_verify_locations(pem / "client.crt")
        context.verify_mode = ssl.CERT_REQUIRED
    with Sink() as sink, Front(sink, protocol, context) as front, front.up():
        yield sink, front.address


def wait_for_a_retry():
    deadline = time.monotonic() + 20
    while "spans.retries" not in tap.counters():
        assert time.monotonic() < deadline
        assert not tap.flush(0.05)


@both_protocols
@pytest.mark.parametrize("mutual", [False, True])
def test_spans_arrive_over_tls(protocol, mutual, pem, start):
    client = {"CLIENT_CERTIFICATE": pem / "client.crt", "CLIENT_KEY": pem / "client.key"}
    with tls_sink(protocol, pem, mutual=mutual) as (sink, address):
        options = client if mutual else {}
        start(PROTOCOL=protocol, ENDPOINT=address, CERTIFICATE=pem / "server.crt", **options)
        tap.begin("op", "secret").end()
        assert tap.shutdown(20)
        assert sink.span("secret")


@both_protocols
@pytest.mark.parametrize(("trusted", "mutual"), [("client.crt", False), ("server.crt", True)])
def test_nothing_is_sent_unless_both_ends_trust_each_other(protocol, trusted, mutual, pem, start):
    with tls_sink(protocol, pem, mutual=mutual) as (sink, address):
        start(PROTOCOL=protocol, ENDPOINT=f"https://{address}", CERTIFICATE=pem / trusted)
        tap.begin("op", "secret").end()
        wait_for_a_retry()
        assert not tap.shutdown(0.2)
        assert not sink.requests


def test_each_signal_has_its_own_endpoint_protocol_and_headers(sink, start):
    with Sink() as other:
        start(
            ENDPOINT=sink.endpoint,
            HEADERS="team=all",
            LOGS_PROTOCOL="http/protobuf",
            LOGS_ENDPOINT=f"{other.http_endpoint}/my/logs",
            LOGS_HEADERS="team=logs",
        )
        tap.begin("op", "span").end()
        tap.logger().error("log")
        assert tap.shutdown(20)
    assert [(sent.signal, sent.headers["team"]) for sent in sink.requests] == [("traces", "all")]
    assert [(sent.path, sent.headers["team"]) for sent in other.requests] == [("/my/logs", "logs")]


def test_the_shared_http_endpoint_gets_each_signals_path(sink, start):
    start(PROTOCOL="http/protobuf", ENDPOINT=f"{sink.http_endpoint}/otlp/")
    tap.begin("op", "span").end()
    tap.logger().error("log")
    assert tap.flush(20)
    assert {sent.path for sent in sink.requests} == {"/otlp/v1/traces", "/otlp/v1/logs"}


@pytest.mark.parametrize("as_date", [False, True])
def test_even_a_flush_waits_out_retry_after(as_date, sink, start):
    start(PROTOCOL="http/protobuf", ENDPOINT=sink.http_endpoint)
    header = formatdate(time.time() + 600, usegmt=True) if as_date else "600"
    sink.refuse(status=429, times=1, metadata=[("Retry-After", header)])
    tap.begin("op", "held").end()
    wait_for_a_retry()
    assert not tap.flush(0.5)
    assert len(sink.requests) == 1


@pytest.mark.parametrize("header", ["1", "soon", "Fri, 25 Dec 99999 00:00:00 GMT"])
def test_a_batch_is_sent_again_after_any_retry_after(header, sink, start):
    start(PROTOCOL="http/protobuf", ENDPOINT=sink.http_endpoint)
    sink.refuse(times=1, metadata=[("Retry-After", header)])
    tap.begin("op", "kept").end()
    assert tap.flush(20)
    assert sink.span("kept")


@both_protocols
def test_a_flush_reaches_a_late_or_restarted_receiver_whatever_the_backoff(
    protocol, sink, start, monkeypatch
):
    monkeypatch.setattr(otlp, "FIRST_BACKOFF", 600)
    monkeypatch.setattr(otlp, "LONGEST_BACKOFF", 600)
    with Front(sink, protocol) as front:
        start(PROTOCOL=protocol, ENDPOINT=front.address)
        tap.begin("op", "early").end()
        wait_for_a_retry()
        with front.up():
            assert tap.flush(20)
        tap.begin("op", "between").end()
        assert not tap.flush(0.1)
        with front.up():
            assert tap.flush(20)
    assert [span.name for span in sink.spans] == ["early", "between"]


@both_protocols
def test_errors_from_an_outage_arrive_without_a_flush(protocol, sink, start):
    with Front(sink, protocol) as front:
        start(PROTOCOL=protocol, ENDPOINT=front.address)
        for number in range(5):
            tap.logger().error("%d", number)
            time.sleep(0.02)
        with front.up():
            sink.wait_for(lambda: len(sink.logs) == 5)
    assert [log.body.string_value for log in sink.logs] == list("01234")


def test_a_server_that_retires_its_connections_fails_no_call(start):
    with Sink(options=[("grpc.max_connection_age_ms", 50)]) as sink:
        start(ENDPOINT=sink.endpoint)
        sink.stall(lambda request: time.sleep(0.15))  # It says so in the middle of each.
        for _ in range(3):
            tap.begin("op", "kept").end()
            assert tap.flush(20)
        assert (len(sink.requests), tap.counters()) == (3, {})


def test_a_server_that_stops_gracefully_need_not_wait_for_an_idle_agent(agent):
    tap.begin("op", "sent").end()
    assert tap.flush(20)
    stopped = agent._grpc.stop(grace=600)
    assert stopped.wait(15)  # After 20 s, the server would give up waiting.


def test_a_request_far_larger_than_the_flow_control_window_arrives(start):
    small = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with Sink(options=[*small, ("grpc.http2.max_frame_size", 16384)]) as sink:
        start(ENDPOINT=sink.endpoint)
        for _ in range(40):
            tap.begin("op", "large", prompt="x" * 60_000).end()
        assert tap.flush(20)
        assert (len(sink.spans), tap.counters()) == (40, {})


def test_grpc_to_an_http_port_is_retried_and_says_so(sink):
    transport = NetworkTransport(read_destination("traces", sink.http_endpoint))
    outcome = transport.send(b"")
    assert isinstance(outcome, otlp.TryAgain)
    assert "not gRPC" in outcome.reason


class Proxy(Front):
    """Takes any CONNECT, and leads it to the sink."""

    asked = b""

    def finish_request(self, client, address):
        self.asked = client.recv(65536)
        client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        super().finish_request(client, address)


def test_grpc_goes_through_the_proxy_that_its_variables_name(sink, monkeypatch):
    with Proxy(sink, "grpc") as proxy, proxy.up():
        monkeypatch.setenv("grpc_proxy", f"http://me:p%40ss@{proxy.address}")
        monkeypatch.setenv("no_grpc_proxy", "other.invalid")
        client = Client(read_destination("traces", "collector.invalid:4317"))
        assert client.send(b"") == otlp.Accepted()
        client.close()
    assert proxy.asked.startswith(b"CONNECT collector.invalid:4317 ")
    assert b"Basic " + base64.b64encode(b"me:p@ss") in proxy.asked


@pytest.mark.parametrize(
    ("exempt", "host"),
    [
        ("a, .invalid", "b.invalid"),
        ("*", "b.invalid"),
        ("192.0.2.0/24", "192.0.2.1"),
        ("", "[::1]"),
    ],
)
def test_no_proxy_is_used_for_exempt_hosts(exempt, host, monkeypatch):
    monkeypatch.setenv("grpc_proxy", "http://proxy.invalid:3128")
    monkeypatch.setenv("no_grpc_proxy", exempt)
    assert _proxy_for(read_destination("traces", host)) is None
