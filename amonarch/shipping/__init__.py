"""Carrying code and objects to workers. The controller's side and the worker both use it."""
