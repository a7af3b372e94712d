import sys
from types import SimpleNamespace

import pytest

from tensortap.engines.vllm import worker


@pytest.fixture
def vllm_settings(monkeypatch):
    """`vllm.envs`, which is all that the worker's adapter imports from vLLM."""
    envs = SimpleNamespace(
        VLLM_DISABLE_COMPILE_CACHE=True, VLLM_DISABLE_REQUEST_ID_RANDOMIZATION=False
    )
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(envs=envs))
    yield envs
    worker.client_id.cache_clear()
    worker._client_ids.cache_clear()
