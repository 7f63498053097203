"""The `torch.distributed` groups that workers host for users' functions."""
