"""`compile`: a function's commands, recorded once and replayed with one message."""
