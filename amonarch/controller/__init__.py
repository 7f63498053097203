"""The controller: plain state machines, and the asyncio shell that connects them to workers.

A mesh gives its commands to a `Backend`, and no caller asks which kind it has. For live workers:

- The *outbox* holds the commands that wait to be sent. Each is addressed to a *lane*, which is a
  place's ranks with its stream, and carries its *site*, the user's line that issued it. Batches
  grow under a steady flow, from 16 commands to 2,048. They shrink again as the program nears the
  point at which it fetched last time, since a fetch waits for the last batch.
- The *ledger* holds what was sent and is not finished. A fetch is answered by every rank of its
  mesh, and the ledger keeps the earliest failure.
- The *inbox* turns the workers' replies into results and errors.
- The *membership* says which ranks have a worker. A death shows as a closed link, an exit status, a
  report of a crash, or silence that the supervisor does not explain. A replacement has a new link,
  so nothing that the old worker sent can arrive. The *epoch* counts the times that groups had to
  connect anew.

When the program has dropped a stream and every rank has finished its work, the stream is retired:
its threads, groups and plans go, and a later command makes them anew. The latest eight are kept.
"""
