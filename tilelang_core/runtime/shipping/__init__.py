"""A finished kernel as files: an archive for Python, and a launcher for C. Nothing here imports the IR or TVM."""
