"""Batches on disk.

`files` is their format, `directory` says where they are and whose, `journal` writes and bounds a
process's own, and `recovery` delivers what dead processes left. `crash` notes how a process ended,
with `step_ring` and `last_memory` for what it was doing, and `deaths` tells the survivors.
"""
