"""Traces JAX's TPU kernels to StableHLO, in a process of its own that never imports torch."""
