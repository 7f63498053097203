"""What each rank holds and is doing: asking for it, laying it out, and keeping it in view.

A worker's *meter* counts its busy time, which leaves out prompts, collectives, transfers and waits
for a borrow. On a GPU, a stream is busy until the device has finished. The controller's *chronicle*
remembers failures and losses, and a *sheet* is a status as cells of text.

A view asks once a second. If that would take over 0.5% of a process's time, it asks less often,
down to once in ten seconds. All of a notebook's views of one mesh share that work.
"""
