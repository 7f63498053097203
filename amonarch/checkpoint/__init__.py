"""`save` and `load`. The stored format is described in docs/checkpoints.md."""
