"""A worker process: an I/O thread, and a thread for each stream.

The first two calls of an op are checked against the promised metadata, and later ones run as
generated code. A failure leaves a *mark* on the storages of a command's results and writes. While
any mark exists, commands check their inputs. A thread that others count on is started with
`start_vital`, so that its death ends the worker and is not a hang.

On CUDA, a stream is a CUDA stream and a borrow is two events. An ident is complete when an event
behind it has fired and its doubts are decided.

A shortage of memory, threads or descriptors fails only the value that needed them, and a stream
that gets no thread shares the spare one. A worker is still lost if it has no memory for a message
of a few megabytes, or if a replay needs two streams that both have no thread.
"""
