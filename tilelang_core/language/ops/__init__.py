"""The operations that a kernel calls as `T.name`."""
