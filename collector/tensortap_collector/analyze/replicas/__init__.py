# ruff: noqa: F401
"""TRANSITION: old names, until their users have moved."""

from tensortap_collector.analyze.peers import Replica, without_equals
