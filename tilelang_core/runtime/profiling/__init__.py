"""The profiler: a build of a kernel that times itself, and what its counters say."""
