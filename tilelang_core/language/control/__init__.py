"""Launches and loops."""
