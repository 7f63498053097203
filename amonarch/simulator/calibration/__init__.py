"""Measures a real mesh, to find the model's constants."""
