"""What amonarch needs of torch's insides: private names, global state and patches."""
