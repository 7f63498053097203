"""What users hold: meshes, streams, tensors and remote functions, turned into commands."""
