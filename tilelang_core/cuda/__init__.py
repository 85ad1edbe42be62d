"""What kernels import for NVIDIA GPUs alone."""
