"""Arrays and StableHLO modules from NumPy and JAX."""
