"""Whole models on a mesh: their parameters made global, loaded, initialised and exported."""
