"""The probe, three times over: Triton for GPUs, Numba for CPUs, and a NumPy reference for both."""
