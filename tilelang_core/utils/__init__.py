"""Helpers, under the module paths that scripts know."""
