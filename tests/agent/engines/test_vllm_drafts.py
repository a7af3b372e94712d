import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tensortap.engines.engine import Feature
from tensortap.engines.vllm import drafts


@pytest.mark.parametrize("level", ["none", "summary"])
def test_accepted_drafts_are_counted_and_shown_only_to_clients_that_saw_them(
    vllm_settings, monkeypatch, level
):
    class Scheduler:
        num_spec_tokens, spec_decode_metrics_level = 2, level
        vllm_config = Mock(model_config=SimpleNamespace(served_model_name="tiny", revision="v2"))
        add_request = _free_request = lambda *_: None

    tally = SimpleNamespace(histogram=[1, 0, 3], num_verified_tokens=8)
    stats = Mock(**{"RequestSpecDecodeMetrics.new.return_value": tally})
    monkeypatch.setitem(sys.modules, "vllm.v1.metrics.stats", stats)
    monkeypatch.setattr(drafts, "outputs", outputs := Mock())
    assert Feature("vLLM", "drafts").attach(drafts.HOOKS, {"scheduler": Scheduler}, drafts)
    request = SimpleNamespace(request_id="cmpl-a-0-0123abcd", resumable=False)
    Scheduler().add_request(request)
    Scheduler()._free_request(request)
    outputs.add_drafts.assert_called_once_with(("tiny", "v2"), "cmpl-a", drafted=8, accepted=6)
    assert request.spec_decode_metrics is (None if level == "none" else tally)
