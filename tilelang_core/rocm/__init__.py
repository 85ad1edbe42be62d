"""Helpers for AMD GPUs, under the module paths that scripts know."""
