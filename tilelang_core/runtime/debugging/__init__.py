"""The tile debugger: runs one block of a program as it was written, and keeps every tile that the block writes."""
