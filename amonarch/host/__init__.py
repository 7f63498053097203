"""The supervisor, which starts a host's workers, watches them and replaces them.

It kills a worker's whole session when the worker is lost, or when the controller closes or dies.
With eight or more workers it is also their relay, which has a queue for each worker, so that a
stopped one holds up no other. A message takes the relay if it has at most 1 MiB and no tensor over
64 KiB, and an answer if it has at most 16 KiB. Output, failures and debugger prompts always take
the worker's own link.
"""
