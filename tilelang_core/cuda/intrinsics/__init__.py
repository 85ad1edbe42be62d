"""Formats that kernels share with the tensor cores."""
