"""Launches, loops and tile schedulers."""
