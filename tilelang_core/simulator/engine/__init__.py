"""Compiles a program to closures, and runs its threads in turns."""
