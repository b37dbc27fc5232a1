"""Benchmarks. Each measures gpuq beside its yardsticks in one run, and prints ratios."""
