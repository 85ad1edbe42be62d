"""The GPUs that we compile for, and their families of instructions."""
