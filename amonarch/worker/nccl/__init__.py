"""Collectives and sends of tensors on a device. A stream launches them, and waits for no peer.

1. The stream waits at the *turnstile*, which orders launches across streams.
2. `reductions.py` launches NCCL on the tensors where they lie. An input that has failed is replaced
   by zeros, so every member launches the same calls.
3. The stream goes on at once. It does not know yet whether a peer's input had failed, or whether
   the kernel will be aborted, so each result carries a *doubt*.
4. Members later agree on a *verdict*, which clears the doubts or turns them into failures.
5. Whatever takes a value out of the worker, such as a fetch, first waits for that value's doubts.

A send is launched from a copy, so that the sender does not wait for the receiver. A remote
function's own collectives are launched at once, while a *clerk* checks them against its peers'.

Bitwise reductions, and dtypes that NCCL lacks, are gathered in pieces that each rank combines.
`float16` over more than two ranks is summed in `float32`, so that a partial result cannot overflow.
NCCL's `min` and `max` ignore a NaN where torch's return it, so on floats they take a second
collective.
"""
