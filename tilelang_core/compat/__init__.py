"""Upstream's import paths, and the helpers that only scripts written for upstream use. `paths.py` is the table."""
