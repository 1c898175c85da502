"""Decoding with a cache: projected for a v6e, and timed on this machine's plugin."""
