"""What the passes of several stages ask about a program."""
