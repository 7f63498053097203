"""Takes a program's commands in place of workers, and makes tasks of them."""
