"""Tensor statistics: probes on the device, steps and judgement on the host."""
