"""What connects a live controller to its workers, on an event loop and a thread of its own."""
