"""Runs a kernel in a worker process, where a fault or a hang costs nothing."""
