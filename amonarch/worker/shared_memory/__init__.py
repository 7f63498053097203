"""How the ranks of one host pass host tensors to each other.

A *segment* is the memory that a group shares: at most 1 MiB for each member and 32 MiB in all. A
worker that is in many groups gives the later ones less, and one whose `ulimit -f` is under 64 MiB
uses gloo alone.

A waiting member sleeps on a semaphore, and wakes every 50 ms to look for a death or an abort. If
every rank has a core, it first polls for up to 150 microseconds, as long as that keeps paying off.
"""
