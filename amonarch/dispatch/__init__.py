"""From a call of torch to a command."""
