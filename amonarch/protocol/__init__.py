"""What the controller and the workers say to each other. Nothing here does I/O."""
