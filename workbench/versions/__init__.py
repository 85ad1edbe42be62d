"""What an edit changed: snapshots of kernels, and their comparison."""
