"""The tools that explain a run, and their command line."""
