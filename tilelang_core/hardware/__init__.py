"""What the compiler knows about a device: its limits and its instructions."""
