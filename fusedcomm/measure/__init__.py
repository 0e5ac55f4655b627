"""Measuring code that the benchmarks share. Private."""
