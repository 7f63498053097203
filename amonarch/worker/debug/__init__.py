"""Looking into a worker: pdb, interrupts, the watchdog and tracing.

A *probe* is a command that looks for NaNs in what an op made. In backward, an op fails only if its
NaN reaches a gradient, since some of torch's formulas make one and then mask it.

An interrupt or a pause also reaches a function that sleeps, is in a CPU collective, or waits on an
event, queue, future or thread. Any other call to C, such as `Lock.acquire`, must return first.
"""
