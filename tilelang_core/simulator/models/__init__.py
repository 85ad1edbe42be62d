"""What each family of instructions does, from the vendors' manuals and not from the compiler."""
