"""Single hardware instructions, for programs that schedule them by hand. docs/hand-level.md describes them."""
