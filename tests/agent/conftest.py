import contextlib
import os
import subprocess
import sys

import pytest

import tensortap as tap
from tensortap.fleet import heartbeat
from tensortap_proto.fleet_pb2 import HeartbeatReply
from tests.agent.scripts import IMPORTS
from tests.support.otlp_sink import Sink


@pytest.fixture
def fleet(monkeypatch):
    """A receiver with the Fleet service, which asks for a heartbeat every 50 ms."""
    for patience in ("_GOODBYE_TIME", "_DOUBTFUL_GOODBYE_TIME"):  # A busy machine needs longer.
        monkeypatch.setattr(heartbeat, patience, 20)
    with Sink(fleet_reply=HeartbeatReply(interval_millis=50)) as receiver:
        yield receiver
        receiver.accept()
        tap.shutdown()


@pytest.fixture
def launch(sink, tmp_path):
    """Starts a script in which `tap.init()` sends to the sink."""
    with contextlib.ExitStack() as stack:

        def launch(code, command=("worker.py",), **options):
            (tmp_path / "worker.py").write_text(IMPORTS + code)
            own = {"OTEL_EXPORTER_OTLP_ENDPOINT": sink.endpoint}
            process = subprocess.Popen(
                [sys.executable, *command],
                env={**os.environ, **own, "TENSORTAP_SPOOL_DIR": str(tmp_path / "spool")},
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                text=True,
                **options,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield launch
