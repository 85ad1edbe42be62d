"""Binds a compiled kernel's arguments and launches it. Nothing here imports the IR or TVM."""
