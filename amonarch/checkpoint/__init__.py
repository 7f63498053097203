"""`save` and `load`. The stored format is described in docs/checkpoint-format.md."""
