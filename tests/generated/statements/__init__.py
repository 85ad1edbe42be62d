"""The statements of a generated kernel."""
