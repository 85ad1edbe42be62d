"""Stage 4: turns tile operations into parallel loops, and gives their elements to threads."""
