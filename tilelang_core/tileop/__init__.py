"""Where kernels also find `GemmWarpPolicy`."""
