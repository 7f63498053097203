"""How to run an op on global tensors: pure functions of shapes and spreads. See `choice.choose`."""
