"""The handle that a local tensor became, and what it takes over from that tensor."""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Callable, Mapping

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from amonarch.handles.handle import Handle, place_of, ref_of
from amonarch.handles.spread import Split
from amonarch.movement.regions import Region, RegionIndex
from amonarch.protocol.data import memory_of
from amonarch.shipping import trees
from amonarch.torch_compat.autograd import TENSOR_HOOK_TABLES
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.tensors import version_of

#: A tensor dimension for each mesh dimension: a `Split` from `shard`, or an int from `distribute`.
Splits = Mapping[str, int | Split]
Hook = Callable[[torch.Tensor], object]

_by_tensor = WeakIdKeyDictionary()
_by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, _TwinsOfStorage]
_by_storage = weakref.WeakKeyDictionary()


class Twin:
    """A handle made of a local tensor. If `replaces`, it took that tensor's place in a module."""

    def __init__(self, tensor: torch.Tensor, handle: Handle, split: Splits, replaces: bool) -> None:
        self._handle, self._ref = weakref.ref(handle), ref_of(handle).id
        self.region = Region.of(tensor)
        self.split = split
        self.replaces = replaces
        self.is_parameter = isinstance(tensor, torch.nn.Parameter)
        if replaces or self.is_parameter:  # no other is ever tied
            self.note_equal(tensor, handle)

    @property
    def handle(self) -> Handle | None:
        """`None` once nobody can use it."""
        handle = self._handle()
        if handle is None or place_of(handle).controller.closed:
            return None
        storage = ref_of(handle).storage
        return None if storage is not None and storage.dropped else handle

    def note_equal(self, tensor: torch.Tensor, handle: Handle) -> None:
        self._checksum, self._version = _checksum(tensor), _version(handle)

    def written(self, tensor: torch.Tensor, handle: Handle) -> tuple[bool, bool]:
        """Whether the tensor, and whether the handle, has been written since they were equal."""
        return _checksum(tensor) != self._checksum, _version(handle) != self._version

    def shares_memory_with(self, region: Region) -> bool:
        """Not once the handle has been given other memory, as by `half()`."""
        handle = self.handle if self.region.overlaps(region) else None
        return handle is not None and ref_of(handle).id == self._ref


class _TwinsOfStorage:
    def __init__(self) -> None:
        self._index = RegionIndex()
        self._twins: dict[Region, dict[object, Twin]] = {}

    def keep(self, twin: Twin, key: object) -> None:
        """In place of an earlier one with the same region and key."""
        if twin.region not in self._twins:
            self._twins[twin.region] = {}
            self._index.add(twin.region)
        self._twins[twin.region][key] = twin

    def sharing(self, region: Region) -> list[Twin]:
        near = (twin for each in self._index.near(region) for twin in self._twins[each].values())
        return [twin for twin in near if twin.shares_memory_with(region)]


def _checksum(tensor: torch.Tensor) -> int:
    """A version would miss the writes through `.data`, and through a tensor tied that way."""
    with local():
        if tensor.is_meta:
            return 0
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return zlib.crc32(memory_of(plain, plain.nbytes))


def _version(handle: Handle) -> int:
    return 0 if handle.is_inference() else version_of(handle)


def note_twin(tensor: torch.Tensor, handle: Handle, split: Splits, replaces: bool) -> None:
    twin = Twin(tensor, handle, split, replaces)
    # Of the plain copies only the last is kept, or a loop that makes many would be quadratic.
    kept = [old for old in twins_of(tensor) if old.replaces]
    if replaces:
        kept = [old for old in kept if old.handle is not None and old.handle is not handle]
    _by_tensor[tensor] = [*kept, twin]
    if replaces or twin.is_parameter:
        others = _by_storage.setdefault(tensor.untyped_storage(), _TwinsOfStorage())
        others.keep(twin, (replaces, id(place_of(handle)), *split.items()))


def twins_of(tensor: torch.Tensor) -> list[Twin]:
    twins: list[Twin] = _by_tensor.get(tensor, [])
    return twins


def twins_in_memory_of(tensor: torch.Tensor) -> list[Twin]:
    """Those of the tensors that have elements in common with this one."""
    others = _by_storage.get(tensor.untyped_storage())
    return others.sharing(Region.of(tensor)) if others else []


def carry_hooks(tensor: torch.Tensor, handle: Handle, replaces: bool) -> None:
    """What `register_hook` returned knows only the tensor's own table, and must go on working."""
    with local():
        for name in TENSOR_HOOK_TABLES:
            hooks: dict[int, Hook] | None = getattr(tensor, name)
            if not hooks or (own := getattr(handle, name)) is hooks:
                continue
            if own is None:
                # A copy has a table of its own, so that hooks added later stay apart.
                setattr(handle, name, own := hooks if replaces else type(hooks)())
            for key, hook in hooks.items():
                if own is hooks or key not in own:
                    run = hook if own is hooks else functools.partial(_unless_removed, hooks, key)
                    own[key] = functools.partial(_on_twins, run, id(tensor), weakref.ref(handle))


def _unless_removed(hooks: Mapping[int, Hook], key: int, tensor: torch.Tensor) -> object:
    return hooks[key](tensor) if key in hooks else None


def _on_twins(hook: Hook, owner: int, handle: weakref.ref[Handle], tensor: torch.Tensor) -> object:
    """A hook may close over its parameter, or over others, and means what they have become."""
    if not isinstance(tensor, Handle):
        return hook(tensor)

    def twin_of(value: torch.Tensor) -> torch.Tensor:
        if not (twins := twins_of(value)):
            return value
        mesh, preferred = place_of(tensor).mesh, [handle()] if id(value) == owner else []
        handles = (*preferred, *(twin.handle for twin in twins))
        return next((h for h in handles if h is not None and place_of(h).mesh is mesh), value)

    with _Substituting(twin_of):
        return hook(tensor)


class _Substituting(TorchFunctionMode):
    def __init__(self, substitute: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._substitute = substitute

    def __torch_function__(
        self,
        function: Callable[..., object],
        kinds: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if any(map(twins_of, trees.find((args, kwargs), torch.Tensor, objects=False))):
            args, kwargs = trees.replace((args, kwargs), torch.Tensor, self._substitute)
        return function(*args, **kwargs or {})
