"""Canaries: runs of a model on a fixed input, which the collector compares."""
