"""Stage 1: settles what the traced program means on this device."""
