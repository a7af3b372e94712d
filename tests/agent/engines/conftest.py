import sys
from types import SimpleNamespace

import pytest

from tensortap.engines.vllm import worker


@pytest.fixture
def vllm_settings(monkeypatch):
    """`vllm.envs`. With the ranks' group, it is all that the worker's adapter imports."""
    envs = SimpleNamespace(
        VLLM_DISABLE_COMPILE_CACHE=True, VLLM_DISABLE_REQUEST_ID_RANDOMIZATION=False
    )
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(envs=envs))
    communicator = SimpleNamespace(all_reduce=lambda tensor: tensor)
    group = SimpleNamespace(
        ranks=[0, 1, 2, 3], use_custom_op_call=True, device_communicator=communicator
    )
    state = SimpleNamespace(get_tp_group=lambda: group)
    monkeypatch.setitem(sys.modules, "vllm.distributed.parallel_state", state)
    yield envs
    worker.client_id.cache_clear()
