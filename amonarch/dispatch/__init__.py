"""From a call of torch to a command.

1. `operators.py` or `intercept.py` gets the call. If it has been seen before, a *shortcut* may
   issue it without torch's dispatcher.
2. Otherwise `ops.py` looks up a plan in a cache. Offsets, indices and float scalars are not in the
   key, so loops and optimizers reuse their plans. Spreads and torch's settings are in it.
3. On a miss, `inference.py` works out the results' metadata. It uses a *pattern* if it has seen the
   op with other sizes, and else fake tensors.
4. A function that `handles/issuers.py` has written makes the handles and issues the commands.

A call's *home* is the place at which it makes the tensors that it needs for itself. An op's
*traits* are what is true of it whatever its arguments.
"""
