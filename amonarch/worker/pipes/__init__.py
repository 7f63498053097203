"""The producer processes beside a worker.

A `send` waits while 256 MiB are unread. At close, a producer first gets to read what it was sent,
and then an `EOFError`. If it stays silent for 60 s, it is killed, and that is a failure.
"""
