"""Tells output health how many of each request's draft tokens were accepted.

vLLM counts them for a request that has a tally, which it gives one only if clients may see it. So
we add the tally, and take it away before the request's last output is made.
"""

from typing import Any

from tensortap._core.outputs import outputs
from tensortap.engines.engine import Feature, Hook
from tensortap.engines.vllm import scheduler
from tensortap.engines.vllm.worker import client_id, model_key

_drafts = Feature("vLLM", "drafts")


def _adding(_: object, owner: Any, request: Any, *__: Any, **___: Any) -> None:
    # A request with streamed input has outputs that end a turn, and they would show the tally.
    if owner.num_spec_tokens and not request.resumable:
        from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

        request.spec_decode_metrics = RequestSpecDecodeMetrics.new(owner.num_spec_tokens)


def _ending(_: object, owner: Any, request: Any, *__: Any, **___: Any) -> None:
    if (tally := request.spec_decode_metrics) is None:
        return
    if owner.spec_decode_metrics_level == "none":
        request.spec_decode_metrics = None
    if tally.num_verified_tokens:
        outputs.add_drafts(
            model_key(owner.vllm_config.model_config),
            client_id(request.request_id),
            drafted=tally.num_verified_tokens,
            accepted=sum(length * steps for length, steps in enumerate(tally.histogram)),
        )


HOOKS = (Hook("scheduler", "add_request", _adding), Hook("scheduler", "_free_request", _ending))


def attach() -> None:
    _drafts.after_import(
        scheduler.MODULE, lambda found: _drafts.attach(HOOKS, {"scheduler": found.Scheduler}, found)
    )
