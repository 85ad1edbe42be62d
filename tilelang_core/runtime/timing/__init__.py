"""Times a kernel, and counts the work that it does."""
