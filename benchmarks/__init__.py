"""The benchmark suite, the profiler and the tile tuner."""
