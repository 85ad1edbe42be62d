"""The `%%tile` magic: runs a cell's body, and drives its controls."""
