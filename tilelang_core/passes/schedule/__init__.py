"""Stage 3: decides when things happen, and in which block and warp."""
