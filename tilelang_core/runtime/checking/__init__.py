"""The check of a result, for the workbench, `autotune` and `assert_allclose`. `tilelang_core.checking` exports it."""
