"""What a cell does, with no notebook: for `%%tile` itself, for `inspect`, and for `tile-workbench report`."""
