"""Time and memory for the same commands that workers take."""
