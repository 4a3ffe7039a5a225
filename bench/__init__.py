"""Benchmarks. `pytest --benchmark` runs them, and docs/performance.md states the method."""
