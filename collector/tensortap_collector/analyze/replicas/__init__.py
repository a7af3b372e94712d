"""Compares the replicas of each model with each other, to find silent corruption.

Every function takes the latest heartbeats of live workers, in any order, and keeps no state: an
outlier is returned for as long as it differs.
"""

from tensortap_collector.analyze.replicas.layers import diverging_layers, without_equals
from tensortap_collector.analyze.replicas.records import Outlier, Replica
from tensortap_collector.analyze.replicas.weights import differing_weights, disputed_digests

__all__ = [
    "Outlier",
    "Replica",
    "differing_weights",
    "disputed_digests",
    "diverging_layers",
    "without_equals",
]
