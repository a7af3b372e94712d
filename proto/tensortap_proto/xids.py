"""Xids, the error codes of NVIDIA's driver."""

# A program caused these, and the GPU is sound. NVIDIA's device plugin for Kubernetes ignores them.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
