"""The `torch.distributed` groups that workers host for users' functions.

On the CPU, members compare 24 bytes before each collective, and one has finished when it returns,
even with `async_op=True`. Ranks that have waited 0.3 s tell each other what for. A rank is not
taken for stuck while a thread that its function started is alive.

A function that fails has its groups connected anew, and gloo keeps some 0.3 KB of each connection.
"""
