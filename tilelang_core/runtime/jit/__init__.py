"""Compiles kernels on demand, and caches them."""
