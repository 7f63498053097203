"""Meshes, places and handles as plain data, and the one way in which commands are issued."""
