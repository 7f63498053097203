"""The Python state that a body reads: found while it runs, and checked before each replay."""
