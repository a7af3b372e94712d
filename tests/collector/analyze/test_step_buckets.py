import math
import random

import numpy as np
import pytest

from tensortap_collector.analyze import step_buckets
from tensortap_proto.fleet_pb2 import StepBucket, StepWindow

UNKNOWN_FIELDS = b"", b"\x78\x05", b"\x0d\x01\x02\x03\x04", b"\xa2\x06\x02\x1a\x00"


def random_bucket(chance):
    """Any field may be missing, and some hold what no agent would send."""
    floats = 0, 0.25, chance.random(), -1, math.inf, math.nan
    choices = {
        "phase": [*step_buckets.PHASES * 3, "decoder", "decod", "décode", "mixed" * 40],
        "ranges": [b"", bytes(4), b"\1\2\3", bytes(200), *[chance.randbytes(4)] * 8],
    }
    by_type = {"FLOAT": floats, "BOOL": (False, True), "UINT64": (0, 1, 128, 70_000, 2**64 - 1)}
    for field in StepBucket.DESCRIPTOR.fields:
        for kind, values in by_type.items():
            if field.type == getattr(field, f"TYPE_{kind}"):
                choices[field.name] = values
    bucket = StepBucket(**{name: chance.choice(values) for name, values in choices.items()})
    bucket.MergeFromString(chance.choice(UNKNOWN_FIELDS))
    return bucket if chance.random() < 0.95 else StepBucket()


@pytest.mark.parametrize("count", [0, 1, 60])
def test_windows_read_at_once_give_what_they_do_one_by_one(count):
    chance = random.Random(count)
    windows = [
        StepWindow(
            age_millis=chance.choice((0, 26, 10**12)),
            millis=chance.choice((0, 5000)),
            buckets=[random_bucket(chance) for _ in range(chance.choice((0, 1, 5, 70)))],
            other_steps=chance.choice((0, 26)),
        )
        for _ in range(count)
    ]
    quick, plain = step_buckets.at_once(windows), step_buckets.one_by_one(windows)
    for ours, theirs in zip(quick, plain, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert count < 60 or {0, 1, 2, 3} == set(plain.code[plain.code > 0] & 3)
