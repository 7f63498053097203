"""Random programs, run on real workers and compared with a model. See docs/contributing.md."""
