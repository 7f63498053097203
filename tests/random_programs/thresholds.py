"""Sends the programs' small tensors down the paths that large ones take."""

import importlib
import os

import amonarch

LOW = {
    ("amonarch.protocol.data", "INLINE_BYTES"): 16,  # attachments and the shared ring
    ("amonarch.worker.handlers", "_LARGE_BYTES"): 32,  # fetches with no snapshot
    ("amonarch.worker.stream", "_SMALL_FETCH_BYTES"): 16,  # fetches behind a stream's queue
    ("amonarch.worker.comms.collectives", "BUCKET_BYTES"): 48,  # several rounds in a reduce
    ("amonarch.worker.comms.collectives", "_ONE_TRIP_BYTES"): 64,  # each rank folds a part
    ("amonarch.worker.comms.between_hosts", "DIRECT_BYTES"): 16,  # gloo with no packing
    ("amonarch.worker.comms.transfers", "LOOSE_BYTES"): 24,  # tensors that arrive in place
}
#: Makes each worker a host of its own, for the groups that it has not formed yet.
APART = {("amonarch.worker.shared_memory.segments", "host_identity"): os.getpid}


def _exchange(values):
    old = {}
    for (module, name), value in values.items():
        module_object = importlib.import_module(module)
        old[module, name] = getattr(module_object, name)
        setattr(module_object, name, value)
    return old


def apply(mesh, values=LOW):
    """Sets them here and on the workers, and gives the old ones."""
    with mesh.activate():
        amonarch.remote(_exchange).call_on_all_and_fetch(values).result()
    return _exchange(values)
