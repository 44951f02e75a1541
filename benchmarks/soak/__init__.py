"""A long run under faults. The method is in docs/reference/benchmarks.md."""
