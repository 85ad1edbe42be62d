"""Back ends: a description of each device, and the code that is written for it."""
