"""Stage 2: selects the instructions for GEMMs and copies, and the layouts that they need."""
