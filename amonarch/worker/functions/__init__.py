"""Running users' functions."""
