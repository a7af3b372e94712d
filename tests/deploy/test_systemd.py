"""The units: valid for systemd, and a working path when their commands run."""

import configparser
import shlex
import signal
import sys
from pathlib import Path

from tensortap_collector.otlp.batch import Signal
from tests.deploy.stage import DEPLOY, Stage, tool
from tests.support.certificates import Certificates
from tests.support.collector import wait_for
from tests.support.otlp_client import logs_request, send

FOLDER = DEPLOY / "systemd"
BIN = Path(sys.executable).parent
TOKENS = {f"{name}-token": f"{name}-secret\n" for name in ("ingest", "read", "admin")}


def enter(stage, name, tokens):
    """Install the unit's files on `stage`. Return its section, command and state folder."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(FOLDER / f"tensortap-{name}.service")
    service = unit["Service"]
    state = stage.mount(f"/var/lib/{service['StateDirectory']}")
    stage.mount("/opt/tensortap/bin", source=BIN)
    stage.mount("/etc/tensortap", {f"{name}.toml": (FOLDER / f"{name}.toml").read_text(), **tokens})
    return service, shlex.split(service["ExecStart"]), state


def test_systemd_has_no_complaint_about_the_units(tmp_path):
    for unit in FOLDER.glob("*.service"):
        # It checks that the program exists.
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/tensortap/bin", str(BIN)))
    result = tool("systemd-analyze", "verify", *tmp_path.iterdir())
    assert "tensortap" not in result.stdout + result.stderr


def test_a_hosts_relay_reaches_the_collector_and_both_keep_their_state_where_they_may_write(
    tmp_path,
):
    made = Certificates(tmp_path)
    keys = {"server.pem": made.server_cert.read_text(), "server.key": made.server_key.read_text()}
    of_relay = {"ingest-token": TOKENS["ingest-token"], "ca.pem": made.ca.read_text()}
    with Stage({}) as stage:
        _, command, data = enter(stage, "collector", TOKENS | keys)
        collector = stage.serve(command, token="read-secret", tls=made.client_context())
        node = stage.enter_context(Stage({"collector.example.com:4317": collector.grpc}))
        _, command, spool = enter(node, "relay", of_relay)
        relay = node.serve(command)

        send(relay, logs_request("from a job"), signal=Signal.LOGS)
        wait_for(lambda: collector.api("logs", text="from a job")["logs"])
        assert collector.stop() == 0
        assert list(data.iterdir())
        send(relay, logs_request("during an outage"), signal=Signal.LOGS)
        assert list(spool.glob("*/*.logs"))
        relay.stop(signal.SIGKILL)  # SIGTERM would wait for the collector


def test_a_missing_token_ends_the_relay_with_the_status_that_stops_restarts():
    with Stage({"collector.example.com:4317": "127.0.0.1:0"}) as stage:
        service, command, _ = enter(stage, "relay", {})
        process, log = stage.start(command)
        assert process.wait(60) == service.getint("RestartPreventExitStatus")
        assert "upstream_token_file" in log.read_text()
