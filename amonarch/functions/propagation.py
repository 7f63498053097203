"""Runs a propagator on shape-only tensors, and turns what it did into a promise."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import torch

from amonarch.errors import RequiresGrad, UsageError
from amonarch.functions.mock_group import Listener, MockGroup
from amonarch.functions.process_groups import GroupHandle
from amonarch.handles.fakes import fake, fake_mode, fake_storage, meta_of_fake
from amonarch.handles.handle import Handle, meta_of, offset_of, ref_of
from amonarch.protocol.commands import Output, Promise
from amonarch.shipping.objects import fill, lift
from amonarch.shipping.opaque import OpaqueRef
from amonarch.torch_compat.tensors import fake_tensor, storage_key, version_of

_NEEDS_DATA = (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException)


def propagate(
    name: str,
    run: Callable[..., object],
    arguments: bytes,
    handles: Sequence[object],
    device: str,
    collectives: list[tuple[int, str, int]] | None = None,
    generators: Sequence[bytes] = (),
) -> tuple[Promise, set[int]]:
    """What `run` returns, and the positions of the handles that it writes.

    `collectives` gets those that it calls, as a `Rehearsal` has them.
    """
    grad = torch.is_grad_enabled()
    autocast = torch.is_autocast_enabled(device)
    copies = [fill(state, ()) for state in reversed(generators)]
    with fake_mode(), torch.set_grad_enabled(grad), torch.autocast(device, enabled=autocast):
        given = _stand_ins(handles, [] if collectives is None else collectives)
        fakes = {at: value for at, value in enumerate(given) if isinstance(value, torch.Tensor)}
        versions = {at: version_of(tensor) for at, tensor in fakes.items()}
        storages = {storage_key(tensor): at for at, tensor in fakes.items()}
        args, kwargs = fill(arguments, [*given, *copies])
        try:
            result = run(*args, **kwargs)
        except _NEEDS_DATA as error:
            raise UsageError(
                f"the propagator of {name} needs tensor values ({error}), and it has only shapes; "
                "compute the shapes without them, or use propagate=None"
            ) from error
        except RuntimeError as error:
            if "leaf Variable that requires grad" not in str(error):
                raise
            raise RequiresGrad(
                f"{name} writes to an argument that requires grad, and autograd cannot see inside "
                "a remote function. Call it under torch.no_grad(), or pass a detach()"
            ) from error
        writes = {at for at, tensor in fakes.items() if version_of(tensor) != versions[at]}
        return promise_of(result, storages, len(handles), device), writes


def promise_of(
    result: object, storages: dict[int, int] | None, inputs: int, device: str
) -> Promise:
    """`storages` gives the position of an input for each storage that the inputs have.

    With `None`, the results are copies, and alias nothing.
    """
    skeleton, found = lift(result, (torch.Tensor, OpaqueRef))
    keys = [_storage_of(item) for item in found]
    uses = Counter(keys)
    slots: list[Output | None] = []
    for item, key in zip(found, keys, strict=True):
        if not isinstance(item, torch.Tensor):
            slots.append(None)
            continue
        meta = meta_of(item) if isinstance(item, Handle) else meta_of_fake(item)
        if meta.device == "meta":
            meta = meta._replace(device=device)
        if storages is not None and key is not None and (key in storages or uses[key] > 1):
            storage = storages.setdefault(key, inputs + len(storages))
            slots.append(Output(meta, storage, int(item.storage_offset())))
        else:
            slots.append(Output(meta.dense()))
    return Promise(skeleton, tuple(slots))


def _storage_of(item: object) -> int | None:
    if isinstance(item, Handle) or not isinstance(item, torch.Tensor):
        return None
    return storage_key(item)


def _stand_ins(handles: Sequence[object], collectives: list[tuple[int, str, int]]) -> list[object]:
    """Fakes that alias as the handles do."""
    storages: dict[int, torch.UntypedStorage] = {}
    given: list[object] = []

    def listener(position: int) -> Listener:
        return lambda pattern, nbytes: collectives.append((position, pattern, nbytes))

    for position, handle in enumerate(handles):
        if isinstance(handle, Handle):
            shared = id(ref_of(handle).storage or ref_of(handle))
            storage = storages.setdefault(shared, fake_storage(1 << 60))
            given.append(fake(meta_of(handle), offset_of(handle), storage))
        elif isinstance(handle, GroupHandle):
            given.append(MockGroup(handle.size, listener(position)))
        else:
            given.append(OpaqueRef(None))
    return given
