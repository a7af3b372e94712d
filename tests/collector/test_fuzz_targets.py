"""Keeps the fuzzer's targets working, and the inputs that once broke one."""

import pytest

from fuzz.targets import TARGETS
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.json import from_json


@pytest.mark.parametrize("name", TARGETS)
def test_a_seed_raises_nothing_unexpected_wherever_it_is_cut(name):
    target = TARGETS[name]
    seeds = target.seeds()
    assert seeds
    for seed in seeds:
        for end in range(len(seed), 0, -len(seed) // 10):
            target.parse(seed[:end])


@pytest.mark.parametrize(
    "document",
    [rb'{"\ud800": 1}', rb'{"resourceLogs": [{"resource": {"attributes": [{"\ud800": 1}]}}]}'],
)
def test_a_json_key_that_is_not_unicode_is_ignored_like_any_unknown_one(document):
    assert b"\xed" not in from_json(document, Signal.LOGS.request_type).SerializeToString()
