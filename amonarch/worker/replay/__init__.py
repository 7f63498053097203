"""Running a recording.

Under "inductor", a fused run ends at a collective, a remote function, a random op, a write to a
tensor from outside it, or an op on integers, since a bad index in a fused kernel would abort the
worker. If a run cannot be compiled, the worker says so and runs it unfused.

Under "cudagraphs", ops on host tensors alone run beside the graph. A step runs without one if it
has a borrow that reaches outside it, returns a host tensor, has a kernel that waits for the host,
or needs a new capture more than four times in quick succession.
"""
