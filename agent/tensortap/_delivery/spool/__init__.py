"""Batches on disk.

`files` is their format, `directory` says where they are and whose, `journal` writes and bounds a
process's own, `crash` notes how it ended, and `recovery` delivers what dead processes left.
"""
