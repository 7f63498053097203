"""What workers say to each other: connections, collectives and transfers.

Workers share a host if they have the same kernel, network namespace, user and address. There,
`reduce` and `to_mesh` go through shared memory. All else goes through gloo, including the *hosted
groups* that users' code calls.

A *round* is a piece of a collective that has a fixed size, and a *trip* is one exchange of it. Each
round carries a flag for failures, and their causes follow only if one is set. Between hosts, a
contiguous tensor of 256 KiB or more for each member goes from where it lies, so its sum can round
differently than on one host. Smaller ones, and sums of half precision, are packed in rounds.

Groups exchange addresses through the controller. The first member collects them and passes them on,
so the number of messages is linear in the group's size.
"""
