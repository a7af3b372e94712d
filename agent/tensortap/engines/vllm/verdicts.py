"""Tells vLLM's front end which requests drew a token from non-finite logits.

The verdicts stay on the device until vLLM copies the tokens. They travel in the field that it has
for its own count of NaNs, which leaves out Inf and is by row, where drafts need it by request.
"""

from typing import Any

from tensortap.engines.engine import Feature, Hook
from tensortap.engines.serving import Enforcement, nonfinite_rows

FAIL_REQUESTS, FAIL_HEALTH = Feature("vLLM", "fail_requests"), Feature("vLLM", "fail_health")


def feature_of(enforcement: Enforcement) -> Feature:
    """The check that says whether verdicts can be had."""
    return FAIL_REQUESTS if enforcement.fail_requests else FAIL_HEALTH


class Verdicts:
    """The callbacks of the hooks below, for one worker."""

    def __init__(self, worker: Any, feature: Feature) -> None:
        self._worker, self._feature = worker, feature
        self._batch: Any = None
        self._bad_rows: Any = None

    def attach(self) -> None:
        self._feature.attach(LOAD_HOOKS, {"worker": self._worker}, self)

    def loaded(self, result: Any, error: BaseException | None) -> None:
        if error is not None:
            return
        runner = self._worker.model_runner
        owners = {"runner": runner, "model_state": runner.model_state}
        if runner.batch_sharder is not None:
            self._feature.is_unavailable("sampling is sharded by batch")
        elif self._feature.attach(SAMPLE_HOOKS, owners, self):
            self._feature.works()

    def sampling(self, hidden_states: Any, input_batch: Any, *_: Any, **__: Any) -> None:
        self._batch, self._bad_rows = input_batch, None

    def logits_computed(self, logits: Any, error: BaseException | None) -> None:
        if self._batch is not None and error is None:
            self._bad_rows = nonfinite_rows(logits)  # before masks change them in place

    def sampled(self, result: Any, error: BaseException | None) -> None:
        batch, bad, self._batch, self._bad_rows = self._batch, self._bad_rows, None, None
        if error is not None or batch is None:
            return
        if bad is None:
            self._feature.is_unavailable("a step took its logits from elsewhere")
            return
        output, requests = result[0], batch.num_reqs
        if batch.num_draft_tokens or len(bad) != requests:
            bad = by_request(bad, batch.cu_num_logits[: requests + 1], output.num_sampled)
        output.num_nans = bad.int()  # It has slots, so this raises if the field has gone.


def by_request(bad_rows: Any, bounds: Any, sampled: Any) -> Any:
    """How many of each request's first `sampled` rows are bad. Later ones follow a wrong draft."""
    before = bad_rows.new_zeros(len(bad_rows) + 1, dtype=bounds.dtype)
    before[1:] = bad_rows.cumsum(0)
    bounds = bounds.clamp(max=len(bad_rows))  # A wrong index would be fatal on a GPU.
    ends = (bounds[:-1] + sampled.clamp(min=0)).minimum(bounds[1:])
    return before[ends] - before[bounds[:-1]]


LOAD_HOOKS = (Hook("worker", "load_model", after=Verdicts.loaded),)
SAMPLE_HOOKS = (
    Hook("runner", "sample", Verdicts.sampling, Verdicts.sampled),
    Hook("model_state", "compute_sample_logits", after=Verdicts.logits_computed),
)
