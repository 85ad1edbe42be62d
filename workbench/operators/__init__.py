"""Checks and times a function that launches several kernels, and its gradients."""
