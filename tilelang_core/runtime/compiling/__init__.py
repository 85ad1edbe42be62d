"""Takes a traced program to a binary and a launch plan, and caches both."""
