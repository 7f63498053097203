"""Bytes between processes, and who may send them."""
