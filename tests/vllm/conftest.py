import logging.config
import os
import sys

import pytest

import tensortap as tap
from tensortap.engines import _enable, stopping
from tensortap.engines import vllm as plugin
from tensortap.engines.vllm import worker
from tensortap.engines.vllm.plugin import FATAL_LOGS
from tensortap.integrations.process.logging import downgrade_errors


@pytest.fixture
def enable(monkeypatch, sink):
    """Installs the stand-in. The value loads the plugin in a mode, and returns the sink."""
    from tests.vllm import standin

    for name, module in standin.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{sink.endpoint}")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "0")
    monkeypatch.setenv("TENSORTAP_VLLM_TRACES_ENDPOINT", "")
    # dictConfig would close the handlers of every other test.
    monkeypatch.setattr(logging.config, "_clearExistingHandlers", lambda: None)
    standin.configure_logging()
    engines, start = [], standin.Engine.__init__

    def start_and_remember(self, **options):
        start(self, **options)
        engines.append(self)

    monkeypatch.setattr(standin.Engine, "__init__", start_and_remember)

    def load(mode="1"):
        monkeypatch.setenv("TENSORTAP_VLLM", mode)
        plugin.register()
        return sink

    yield load
    for engine in engines:
        if hasattr(engine.worker.model_runner, "model"):
            engine.worker.shutdown()
    stopping.dismiss([os.getpid()] if stopping._listener else [])
    tap.shutdown()
    downgrade_errors(None)
    _enable.cache_clear()
    worker.client_id.cache_clear()
    worker._client_ids.cache_clear()
    for name in FATAL_LOGS.loggers:
        vars(logging.getLogger(name)).pop("handle", None)
