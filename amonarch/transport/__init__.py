"""Bytes between processes, and who may send them.

- Controller and supervisor use TLS 1.3, in which each end proves that it holds the key. Their
  messages are JSON. The key is in no command line or log, and leaves the supervisor's environment.
- A relay has a second such connection. It carries pickles, so it must first give the supervisor's
  one-time ticket.
- Controller and worker use TLS with a random secret, which travels over the supervisor's
  connection. Nothing is unpickled before the handshake.
- A local mesh uses sockets in a directory that only its user can enter. Large tensors cross such a
  link in a ring of shared memory.
"""
