"""From a call of torch to a command.

1. `operators.py` or `intercept.py` gets the call. If it has been seen before, a *shortcut* may
   issue it without our dispatch hook. Under `no_grad`, a view is then left *loose*.
2. Otherwise `ops.py` looks up a plan in a cache. Offsets, indices and float scalars are not in the
   key, so loops and optimizers reuse their plans. Spreads and torch's settings are in it.
3. On a miss, a plan for other sizes of the same *pattern* may be resized. Otherwise `inference.py`
   works out the results' metadata, from a pattern too if it can, and else on fake tensors.
4. A function that `handles/issuers.py` has written makes the handles and issues the commands.

A call's *home* is the place at which it makes the tensors that it needs for itself. An op's
*traits* are what is true of it whatever its arguments.
"""
