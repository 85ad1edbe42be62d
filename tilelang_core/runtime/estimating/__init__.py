"""Estimates a kernel's time with no GPU. `model.py` gives the steps."""
