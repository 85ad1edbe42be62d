"""Finds where a wrong result went wrong."""
