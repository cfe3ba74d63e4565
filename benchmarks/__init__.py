"""Runnable benchmarks: the papers' experiments, certified accuracy and speed."""
