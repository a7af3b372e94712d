"""/metrics: each process's own series and, from one collector at a time, the fleet's."""

from tensortap_collector.metrics.serving import Reporter, offering_metrics, serving_metrics

__all__ = ["Reporter", "offering_metrics", "serving_metrics"]
