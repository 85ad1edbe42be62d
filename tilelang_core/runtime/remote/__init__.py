"""Calls a function where an executor runs its tasks, with the kernels and tensors that it uses."""
