"""Runs ops on global tensors, by the strategies that the rules choose."""
