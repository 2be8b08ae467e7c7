"""Benchmarks of clmpy beside its peers: `python -m benchmarks`, `python -m benchmarks.startup`."""
