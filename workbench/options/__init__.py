"""The line after `%%tile`: its flags and pairs, as they are typed and as they are evaluated."""
