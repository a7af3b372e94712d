"""A real relay process on free loopback ports."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.collector import Collector, clean_environment

COMMAND = [sys.executable, "-m", "tensortap_collector", "relay"]


@contextlib.contextmanager
def running_relay(upstream, spool_dir, *arguments, env=None, token=None, tls=None):
    """Run `tensortap relay` until the block ends, and yield it as a `Collector`, which it mimics.

    Without a `spool_dir`, `env` must move the default one by setting XDG_STATE_HOME.
    """
    command = [*COMMAND, "--upstream", upstream, "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    command += ["--spool-dir", str(spool_dir)] if spool_dir else []
    with tempfile.TemporaryDirectory(prefix="relay-") as scratch:
        log_path = Path(scratch, "relay.log")
        environment = clean_environment(**(env or {}))
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [*command, *arguments], stdout=log, stderr=log, env=environment
            )
        try:
            relay = Collector(process, log_path, token=token, tls=tls)
            with contextlib.closing(relay.client):
                yield relay
            assert "Traceback" not in relay.output()
        finally:
            process.kill()
            process.wait(60)
            print(log_path.read_text())  # pytest shows it when the test fails
