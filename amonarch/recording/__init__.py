"""`compile`: a function's commands, recorded once and replayed with one message.

A *capture* is the commands that a recording or a `coalescing()` block holds back. A *slot* is a
recording's name for a ref, which each replay fills. A backend starts at the third replay, since the
first two are checked in full.

Besides the Python state that `state/` finds, a recording depends on its tensors' shapes, strides,
dtypes, places and aliases, on their `requires_grad` and hooks, and on grad mode, autocast, torch's
settings and the scope. Numbers, containers and dataclasses among the arguments count by value, and
other objects by identity and by what the body reads of them.

An optimizer's floats change between replays with no new recording, though a setting other than `lr`
takes one at first. A body that passes one to `math`, numpy, `int` or `torch.tensor` needs a
recording for each value, and one that passes its count of steps there runs eagerly.

A failure in a replay fails all that it writes and returns, except views of what it only read. The
failed rank still takes part in the remaining collectives.
"""
