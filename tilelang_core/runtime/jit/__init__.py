"""What users hold: `jit` functions, and the kernels that they compile on demand."""
