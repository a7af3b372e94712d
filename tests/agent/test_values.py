"""An odd value costs at most itself."""

import pytest

import tensortap as tap
from tests.support.otlp_sink import attributes


def _raise(*arguments):
    raise RuntimeError("no")


class Unprintable:
    __str__ = __repr__ = _raise


class Unwalkable(list):
    __iter__ = _raise


class Masked:
    __class__ = property(_raise)


def _circular():
    value = []
    value += [value] * 200
    return value


ODD = {
    "unprintable": Unprintable,
    "unwalkable": lambda: Unwalkable([1]),
    "masked": Masked,
    "circular": _circular,
    "surrogate": lambda: "a\udc80b",
    "huge text": lambda: "x" * 20_000_000,
    "huge list": lambda: ["x" * 60_000] * 5000,
    "huge integer": lambda: 10**50_000,
    "huge integers": lambda: [2**64, -(10**5000)],
}


@pytest.mark.parametrize("make", ODD.values(), ids=ODD)
def test_the_record_and_its_other_attributes_arrive(make, agent):
    odd, kept = make(), "y" * 1000
    argument = odd[:2] if make is ODD["huge list"] else odd  # Printed whole, it is 300 MB.
    with tap.event("op", "span", odd=odd, kept=kept):
        tap.logger().warning("value %s", argument, odd=odd, kept=kept)
    tap.capture_exception(ValueError(argument), odd=odd, kept=kept)
    assert tap.flush(20)
    records = [*agent.spans, *agent.logs]
    assert [attributes(record)["kept"] for record in records] == [kept] * 3
    assert all("odd" in attributes(record) for record in records)
