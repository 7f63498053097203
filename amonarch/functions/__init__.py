"""Users' code on the workers: remote functions, process groups and pipes."""
