"""Side-by-side timings of every feature: ``python -m benchmarks.speed``."""
