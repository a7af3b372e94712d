"""Tokens and Unix sockets."""

import contextlib
import socket
import socketserver
import tempfile
import threading
from urllib.parse import urlsplit

import grpc
import pytest

import tensortap as tap
from tensortap._delivery.destination import read_destination


@pytest.fixture(params=["grpc", "http/protobuf"])
def endpoint(request, sink, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
    return f"http://{sink.endpoint}" if request.param == "grpc" else sink.http_endpoint


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)


def test_records_go_through_a_unix_socket_with_the_token(endpoint, sink):
    def pass_on(client, *ignored):
        with socket.create_connection(("127.0.0.1", urlsplit(endpoint).port)) as upstream:
            threading.Thread(target=_copy, args=(upstream, client), daemon=True).start()
            _copy(client, upstream)

    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/a b#.sock", pass_on) as server,
    ):
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tap.init(endpoint=f"unix:{server.server_address}", token="s3cret")
        tap.begin("op", "local").end()
        delivered = tap.shutdown(20)
        server.shutdown()
    assert delivered
    assert sink.span("local")
    sent = sink.requests + sink.heartbeat_requests
    assert {request.headers["authorization"] for request in sent} == {"Bearer s3cret"}


def test_a_refused_token_can_be_replaced_in_its_file(endpoint, sink, tmp_path, monkeypatch):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbfold\r\n")
    monkeypatch.setenv("TENSORTAP_TOKEN_FILE", str(file))
    sink.refuse(grpc.StatusCode.UNAUTHENTICATED, status=401)
    tap.init(endpoint=endpoint)
    tap.begin("op", "kept").end()
    while not sink.requests:
        assert not tap.flush(0.05)
    file.write_text("new")
    sink.wait_for(lambda: sink.requests[-1].headers["authorization"] == "Bearer new")
    sink.accept()
    assert tap.shutdown(20)
    assert sink.requests[0].headers["authorization"] == "Bearer old"
    assert sink.span("kept")


def test_a_signals_own_authorization_beats_the_token_variable(monkeypatch):
    monkeypatch.setenv("TENSORTAP_TOKEN", "s3cret")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "Authorization=Basic%20eA==")
    traces, logs = (read_destination(signal, None) for signal in ("traces", "logs"))
    assert traces.headers == (("authorization", "Basic eA=="),)
    assert logs.headers == (("authorization", "Bearer s3cret"),)
    assert "s3cret" not in repr(logs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token": "s3cret\nx: y"}, "token must be one word"),
        ({"endpoint": "unix:"}, "path of a socket"),
        ({"endpoint": "unix:/" + "a" * 200}, "up to 103 bytes"),
    ],
)
def test_a_bad_token_or_socket_is_refused_and_no_secret_shown(arguments, message):
    with pytest.raises(ValueError, match=message) as raised:
        tap.init(**arguments)
    assert "s3cret" not in str(raised.value)
