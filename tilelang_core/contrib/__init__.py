"""Queries about toolchains, under the module paths that scripts know."""
