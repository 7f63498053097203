"""What `fsdp=` and `dtype=` do while a model runs."""
