"""The producer processes beside a worker."""
