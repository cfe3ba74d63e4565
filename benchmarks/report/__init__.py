"""Make the tables and figures of docs/results.md from the runs in benchmarks/results."""
