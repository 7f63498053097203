"""Users' code on the workers: remote functions, process groups and pipes.

1. `packing.py` pickles a function and its arguments, with slots in place of the handles. With the
   changed variables that `shipping/` finds, that makes a *shipment*.
2. A propagator, if there is one, runs on fake tensors and makes the promise. What it did there is a
   *rehearsal*, which the simulator charges for.
3. `worker/functions/` applies the variables and torch's settings, runs the function, and checks the
   promise. Until its tensors have refs, the result is a *bundle*.

Without a propagator, a result that aliases an argument or other state on the worker is copied. A
generator under `iterate` keeps its own grad mode, autocast and random state across `yield`. Its
arguments are not copied, so a borrow must last until the loop ends.

A pipe's `recv` only takes a *claim*, which is the right to one message. The stream waits for the
message at the first op on its tensors, so a later `send` never queues behind it.
"""
