"""Stage 6: writes one thread's program, vectorised, bounds-checked and flat."""
