"""The controller's side of debugging: sessions, consoles, stall reports and traces.

One `breakpoint()` goes like this:

1. `worker/debug/runner.py` starts a pdb on the stream's own thread.
2. Pdb reads from a channel, which sends `Prompted` to the controller, past the streams.
3. The *desk*, which is one controller's debugger, makes a *session* for that pause.
4. A line from a console or from `mesh.debugger` returns to the channel as `DebugInput`.
5. Pdb answers with another `Prompted`, or with `Resumed`. A loss or a close ends the session too.

A step that waits for another paused rank, or runs for over two minutes, lets the prompt move on.
Closing the mesh continues whatever is paused, and so does killing `amonarch debug`. Blocking on
paused work raises `WouldDeadlock`, unless a prompt or another thread could resume it.
"""
