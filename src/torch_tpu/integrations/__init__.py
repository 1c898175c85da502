"""Adapters for libraries that keep a fixed list of devices. None acts until it is asked to."""
