"""The sidecar: acknowledges a batch once it is on its disk, and forwards the same bytes."""
