"""Trace and span ids, from a private generator, because engines seed `random`."""

import os
import random

_generator = random.Random()
os.register_at_fork(after_in_child=_generator.seed)

random_bits = _generator.getrandbits
