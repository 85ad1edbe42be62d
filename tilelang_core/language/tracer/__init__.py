"""Runs a kernel's Python and builds its program."""
