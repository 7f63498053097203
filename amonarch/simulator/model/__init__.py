"""Tasks, and the time and memory that they take on given hardware."""
