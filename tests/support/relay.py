"""A real relay process on free loopback ports."""

import contextlib
import sys
import tempfile
from pathlib import Path

from tests.support.collector import Collector, clean_environment
from tests.support.launch import launch

COMMAND = [sys.executable, "-m", "tensortap_collector", "relay"]


@contextlib.contextmanager
def running_relay(upstream, spool_dir, *arguments, env=None, token=None, tls=None, fresh=False):
    """Run `tensortap relay` until the block ends, and yield it as a `Collector`, which it mimics.

    Without a `spool_dir`, `env` must move the default one by setting XDG_STATE_HOME.
    """
    command = ["relay", "--upstream", upstream, "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    command += ["--spool-dir", str(spool_dir)] if spool_dir else []
    with tempfile.TemporaryDirectory(prefix="relay-") as scratch:
        log_path = Path(scratch, "relay.log")
        environment = clean_environment(**(env or {}))
        process = launch([*command, *arguments], log=log_path, env=environment, fresh=fresh)
        try:
            relay = Collector(process, log_path, token=token, tls=tls)
            with contextlib.closing(relay.client):
                yield relay
            assert "Traceback" not in relay.output()
        finally:
            process.kill()
            process.wait(60)
            print(log_path.read_text())  # pytest shows it when the test fails
