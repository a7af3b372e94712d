"""What the plugin does before it meets vLLM. tests/engines has the real engine."""

import os
import signal
import subprocess
import sys

import pytest

from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes


def registered(code, **variables):
    script = f"from tensortap.engines.vllm import register\nregister()\n{code}"
    command, env = [sys.executable, "-c", script], os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("value", ["", "0"])
def test_unless_enabled_it_imports_nothing_heavy_and_starts_nothing(value):
    code = """
import sys, threading
heavy = {"grpc", "numpy", "torch", "vllm", "tensortap.engines.vllm.plugin"}
print(heavy & set(sys.modules), threading.active_count())
"""
    result = registered(code, TENSORTAP_VLLM=value)
    assert (result.stdout, result.stderr) == ("set() 1\n", "")


@pytest.mark.parametrize(
    "variable", ["TENSORTAP_VLLM", "TENSORTAP_LOG_LEVEL", "TENSORTAP_FAIL_HEALTH"]
)
def test_a_bad_setting_is_named_and_leaves_vllm_alone(variable):
    code = """
import os, threading
print(os.environ.get("VLLM_DISABLE_COMPILE_CACHE"), threading.active_count())
"""
    result = registered(code, **{"TENSORTAP_VLLM": "layers", variable: "loud"})
    (warning,) = result.stderr.splitlines()
    assert (result.stdout, variable in warning) == ("None 1\n", True)


def test_a_fatal_error_arrives_although_the_process_is_killed_at_once(sink):
    code = """
import logging, os, signal
try:
    raise MemoryError("no room for the KV cache")
except MemoryError:
    logging.getLogger("vllm.v1.engine.core").exception("EngineCore failed to start.")
os.kill(os.getpid(), signal.SIGKILL)
"""
    endpoint = f"http://{sink.endpoint}"
    result = registered(code, TENSORTAP_VLLM="1", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    assert result.returncode == -signal.SIGKILL
    errors = [attributes(log) for log in sink.logs if log.severity_number >= 17]
    assert [one[names.EXCEPTION_MESSAGE] for one in errors] == ["no room for the KV cache"]
