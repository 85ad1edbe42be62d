"""The program under construction, what is known of it, and the errors that end a trace."""
