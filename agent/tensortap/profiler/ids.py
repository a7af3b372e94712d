"""Trace and span ids, from a private generator, because engines seed `random`."""

import random
import struct

from tensortap._forks import reset_in_child

_STOCK = 256

_generator = random.Random()
random_bits = _generator.getrandbits

# Drawn many at a time. Taking one is atomic, and raises IndexError when a `new_` call is due.
_span_ids: list[bytes] = []
_trace_ids: list[bytes] = []
take_span_id, take_trace_id = _span_ids.pop, _trace_ids.pop
_span_stock, _trace_stock = struct.Struct("8s" * _STOCK), struct.Struct("16s" * _STOCK)


def new_span_id() -> bytes:
    return _restock(_span_ids, _span_stock)


def new_trace_id() -> bytes:
    return _restock(_trace_ids, _trace_stock)


def _restock(stock: list[bytes], layout: struct.Struct) -> bytes:
    drawn: tuple[bytes, ...] = layout.unpack(_generator.randbytes(layout.size))
    stock += drawn[1:]
    return drawn[0]


def _part_from_parent() -> None:
    _generator.seed()
    _span_ids.clear()
    _trace_ids.clear()


reset_in_child(_part_from_parent)
