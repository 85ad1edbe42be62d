"""The autotuner and the profiler."""
