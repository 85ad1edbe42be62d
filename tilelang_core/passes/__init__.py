"""The compiler's passes, one a file. Private: users see them through `kernel.trace`."""
