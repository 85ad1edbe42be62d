"""Measures the estimate and `auto` against a GPU, and fits the estimate's constants. See docs/estimate.md."""
