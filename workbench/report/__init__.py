"""Builds a cell's report, and renders it."""
