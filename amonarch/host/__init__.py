"""The supervisor, which starts a host's workers, watches them and replaces them."""
