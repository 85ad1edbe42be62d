"""What a kernel's names hold: scalars, vectors, buffers and parameters."""
