"""Pure functions: from a batch to the facts that are stored, and from those to verdicts."""

from tensortap_collector.analyze.batch import analyze
from tensortap_collector.analyze.facts import Facts
from tensortap_collector.analyze.occurrences import TooManyErrors

__all__ = ["Facts", "TooManyErrors", "analyze"]
