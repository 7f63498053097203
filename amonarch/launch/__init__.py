"""Ways to start workers and get a mesh over them."""
