"""What a kernel's names hold: scalars, vectors and buffers."""
