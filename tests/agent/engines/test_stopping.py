"""A parent's kill is no crash, even if the child cannot answer. tests/engines has real stops."""

import os
import signal
import subprocess
import sys

import pytest

from tensortap._delivery.spool import crash
from tensortap.engines import stopping

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs abstract sockets")

CHILD = """
import os, signal
from tensortap.engines import engine, stopping
engine.start_agent("llm", {})
stopping.listen(engine.Feature("LLM", "clean_stop"))
os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.mark.parametrize("dies_meanwhile", [False, True])
def test_a_frozen_child_has_crashed_only_if_it_died_before_its_parent_gave_up(
    sink, spool_dir, monkeypatch, dies_meanwhile
):
    monkeypatch.setattr(stopping, "_spool", spool_dir)
    monkeypatch.setattr(stopping, "_PATIENCE", 0)
    env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{sink.endpoint}"}
    with subprocess.Popen([sys.executable, "-c", CHILD], env=env) as child:
        try:
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            with stopping.dismissing([child.pid]):
                if dies_meanwhile:
                    child.kill()
                    child.wait()
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    (worker,) = spool_dir.glob(f"*/{crash.WORKER}")
    assert (crash.read_report(worker.parent).record is not None) == dies_meanwhile
