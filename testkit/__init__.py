"""Servers, scripted models and small datasets that the tests and the benchmarks share."""
