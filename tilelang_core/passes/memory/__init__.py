"""Stage 5: allocates shared memory, and places the barriers and fences that follow from it."""
