import pytest

from tests.support.certificates import Certificates
from tests.support.collector import running_collector


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="package")
def guarded(certificates, tmp_path_factory):
    """A collector with mutual TLS and all three tokens. Its own client is the administrator."""
    file = tmp_path_factory.mktemp("tokens") / "ingest"
    file.write_bytes(b"\xef\xbb\xbfingest-secret\r\nnext-ingest-secret\r\n")
    env = certificates.server_environment(mutual=True) | {
        "TENSORTAP_INGEST_TOKEN_FILE": str(file),
        "TENSORTAP_READ_TOKEN": "read-secret",
        "TENSORTAP_ADMIN_TOKEN": "admin-secret",
    }
    tls = certificates.client_context(mutual=True)
    with running_collector(env=env, token="admin-secret", tls=tls) as collector:
        yield collector
        assert "secret" not in collector.output() + collector.client.get("/metrics").text
        # With its client's connection still open, which must not hold up the stop.
        assert collector.stop() == 0
        assert "graceful shutdown exceeded" not in collector.output()
        assert "Traceback" not in collector.output()
