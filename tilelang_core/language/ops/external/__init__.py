"""Reaching outside the kernel."""
