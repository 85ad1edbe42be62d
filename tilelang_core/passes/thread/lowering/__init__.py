"""Lowering tile operations to the code of one thread. One pass does it all, because fragments change meaning."""
