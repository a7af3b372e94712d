import pytest

from tensortap_collector.relay.settings import RelaySettings
from tensortap_collector.settings import StartupError, load


@pytest.mark.parametrize(
    ("upstream", "expected"),
    [
        ("grpc://collector:4317", ("grpc", "collector:4317", "/v1/logs", False)),
        ("grpcs://[::1]:4317/", ("grpc", "[::1]:4317", "/v1/logs", True)),
        ("https://gateway/otlp/", ("http/protobuf", "gateway:443", "/otlp/v1/logs", True)),
        ("unix:///run/a.sock", ("grpc", "unix:/run/a.sock", "/v1/logs", False)),
    ],
)
def test_the_upstream_says_how_and_where_to_send(upstream, expected):
    to = load(RelaySettings, upstream=upstream).upstream_for("logs")
    assert (to.protocol, to.address, to.path, to.tls is not None) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"upstream": None}, "needs --upstream"),
        ({"upstream": "collector:4317"}, "expected grpc://HOST:PORT"),
        ({"upstream": "grpc://collector"}, "expected grpc://HOST:PORT"),
        ({"upstream": "http://collector:99999"}, "Port out of range"),
        ({"upstream": "http://a..b:4318"}, "host"),
        ({"upstream": "http://collector/v1/traces"}, "leave out /v1/traces"),
        ({"upstream": "https://me:hunter2@collector"}, "set upstream_token"),
        ({"upstream_ca_file": __file__}, "need a grpcs://"),
        ({"upstream_key_file": __file__}, "go together"),
        ({"upstream": "https://collector", "upstream_ca_file": __file__}, "as PEM"),
        ({"spool_bytes": 10}, "spool-bytes"),
    ],
)
def test_a_bad_setting_is_named_without_its_secret(given, cause):
    with pytest.raises(StartupError, match=cause) as refused:
        load(RelaySettings, **{"upstream": "grpc://collector:4317"} | given)
    assert "hunter2" not in str(refused.value)
