"""Small random models of many architectures, forward and backward, against the CPU."""
