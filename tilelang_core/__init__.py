"""A compiler and runtime for the TileLang language."""
