"""Simulated memory, and the detection of data races and bank conflicts in it."""
