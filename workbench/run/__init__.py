"""Runs a cell's kernel, and checks, times and tunes it."""
