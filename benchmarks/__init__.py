"""Benchmarks. Run them through `scripts/bench`."""
