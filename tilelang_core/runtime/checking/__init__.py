"""The check of a result, for the workbench, `autotune` and `assert_allclose`. `interface.py` is its public part."""
