"""Pure functions from a decoded batch to the facts that the store indexes and counts."""

from tensortap_collector.analyze.facts import Facts
from tensortap_collector.analyze.findings import TooManyErrors
from tensortap_collector.analyze.signals import analyze

__all__ = ["Facts", "TooManyErrors", "analyze"]
