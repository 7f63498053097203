"""A worker process: an I/O thread, and a thread for each stream."""
