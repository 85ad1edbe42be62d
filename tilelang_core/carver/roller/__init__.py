"""The search behind recommended tiles, which we do not have."""
