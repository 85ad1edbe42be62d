"""What Python's own statements, expressions and names mean in a kernel."""
