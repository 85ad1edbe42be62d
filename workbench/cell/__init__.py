"""The `%%tile` magic: reads a cell's line and body, and drives its controls."""
