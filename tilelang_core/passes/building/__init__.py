"""Pieces of IR that the passes of several stages build."""
