"""Pure functions from a decoded batch to the facts that the store indexes and counts."""

from tensortap_collector.analyze.batch import analyze
from tensortap_collector.analyze.facts import Facts
from tensortap_collector.analyze.occurrences import TooManyErrors

__all__ = ["Facts", "TooManyErrors", "analyze"]
