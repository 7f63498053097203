"""A call's arguments, taken apart into tensors, scalars that vary, and a cache key for the rest."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from amonarch.dispatch.traits import Traits
from amonarch.errors import UsageError
from amonarch.handles.handle import HANDLE_TYPES, SIGNATURE_OF, Handle, ref_of
from amonarch.handles.place import Place
from amonarch.protocol.commands import Input, Scalar
from amonarch.protocol.metadata import STAND_IN, not_a_handle
from amonarch.torch_compat.dispatcher import Args, Function, Kwargs
from amonarch.torch_compat.settings import current_settings

NUMBERS = frozenset({int, float, bool, complex})
_PLAIN = frozenset(
    {type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme}
)
_QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}


class Arguments:
    """`foreign` says that there is a local tensor, or something else that cannot be sent."""

    __slots__ = ("foreign", "generator", "handles", "key", "scalars")

    def __init__(self, traits: Traits, args: Args, kwargs: Kwargs) -> None:
        self.handles: list[Handle] = []
        self.scalars: list[object] = []
        self.generator: torch.Generator | None = None
        self.foreign = False
        self.key: list[object] = [traits, current_settings()]
        self._scan(args, traits.varies_at)
        if kwargs:
            self.key += kwargs
            self._scan(kwargs.values(), [name in traits.varies for name in kwargs])

    def _scan(self, values: Iterable[Any], varies_at: Iterable[bool]) -> None:
        key = self.key
        for value, varies in zip(values, varies_at):  # noqa: B905  (a keyword doubles its cost)
            kind = type(value)
            if kind in NUMBERS:
                # 1, 1.0 and True are one dict key and three dtypes.
                key.append(kind)
                (self.scalars if varies else key).append(value)
            elif kind in HANDLE_TYPES:
                self.handles.append(value)
                key.append(ref_of(value).signature)
            elif kind in _PLAIN:
                key.append(value)
            elif isinstance(value, (list, tuple)):
                if value and type(value[0]) is int and not varies:
                    key.append(tuple(value))
                else:
                    key.append((list, len(value)))
                    self._scan(value, [varies] * len(value))
            elif isinstance(value, torch.Generator):
                self.generator = value
                key.append(None)
            else:
                self.foreign = True


class Template:
    """The same arguments with `Input` and `Scalar` in place, in the order that `Arguments` has."""

    def __init__(self, traits: Traits, args: Args, kwargs: Kwargs, device: str) -> None:
        self.names: list[str] = []
        self.scalars = 0
        self._traits = traits
        self._device = device
        self.args = tuple(self._mark(n, v) for n, v in zip(traits.names, args, strict=False))
        self.kwargs = {name: self._mark(name, value) for name, value in kwargs.items()}
        self.bound = dict(zip(traits.names, self.args, strict=False)) | self.kwargs

    def positions(self, names: Collection[str]) -> tuple[int, ...]:
        if not names:
            return ()
        return tuple([position for position, name in enumerate(self.names) if name in names])

    def labels(self) -> list[str]:
        return [f"argument {name!r} of {self._traits.label}" for name in self.names]

    def _mark(self, name: str, value: object) -> object:
        if type(value) in HANDLE_TYPES:
            self.names.append(name)
            return Input(len(self.names) - 1)
        if type(value) in NUMBERS:
            if name not in self._traits.varies:
                return value
            self.scalars += 1
            return Scalar(self.scalars - 1)
        if isinstance(value, list | tuple):
            return [self._mark(name, item) for item in value]
        if isinstance(value, torch.device):
            if value == STAND_IN:
                value = torch.device("cuda")
            if value.type not in ("cpu", self._device) or (value.index and value.type != "cpu"):
                raise UsageError(
                    f"this mesh has no device {value}; use mesh.device, which is each rank's own"
                )
            return torch.device(value.type)
        if isinstance(value, torch.dtype) and value in _QUANTIZED:
            raise not_a_handle("quantized", "use torch.fake_quantize_per_tensor_affine()")
        return None if isinstance(value, torch.Generator) else value


#: A call's key among the shortcuts of its last handle's place, that place, its handles and floats.
KeyedCall = tuple[tuple[object, ...], Place, tuple[Handle, ...], tuple[float, ...]]
Reader = Callable[[Function, Args, Kwargs], KeyedCall | None]
#: The types of some values, with `(type, Kinds)` for a sequence.
Kinds = tuple[Any, ...]

_KEYED = frozenset({bool, str, type(None), torch.dtype, torch.device, torch.memory_format})
SEQUENCES = frozenset({list, tuple, torch.Size})
_LONGEST_SEQUENCE = 8
_MOST_READERS = 12

#: For each function, the reader for its latest kinds of arguments. It hands others to the one
#: before it. A loop over the arguments would cost three times as much as these straight lines.
readers: dict[Function, Reader] = {}
_reader_counts: collections.Counter[Function] = collections.Counter()


def read_anew(function: Function, args: Args, kwargs: Kwargs) -> KeyedCall | None:
    """`None` if the call has no handle, or an argument that cannot be part of a key."""
    kinds = _kinds_of((*args, *kwargs.values()))
    if kinds is None or (bind := _reader_binder(kinds, tuple(kwargs))) is None:
        return None
    _reader_counts[function] += 1
    is_full = _reader_counts[function] % _MOST_READERS == 0
    read = readers[function] = bind(read_anew if is_full else readers.get(function, read_anew))
    return read(function, args, kwargs)


def _kinds_of(values: Iterable[Any], depth: int = 2) -> Kinds | None:
    kinds: list[object] = []
    for value in values:
        kind = type(value)
        if kind in HANDLE_TYPES or kind is int or kind is float or kind in _KEYED:
            kinds.append(kind)
            continue
        is_short = kind in SEQUENCES and len(value) <= _LONGEST_SEQUENCE and depth > 0
        if not is_short or (inner := _kinds_of(value, depth - 1)) is None:
            return None
        kinds.append((kind, inner))
    return tuple(kinds)


@functools.lru_cache(maxsize=512)
def _reader_binder(kinds: Kinds, keywords: tuple[str, ...]) -> Callable[[Reader], Reader] | None:
    known: dict[str, Any] = {"settings": current_settings, "keywords": keywords}
    key, handles, floats = ["function", "settings()", *["keywords"] * bool(keywords)], [], []
    lines: list[str] = []

    def require(condition: str) -> None:
        lines.append(f"if {condition}: return otherwise(function, args, kwargs)")

    def take(source: str, kinds: Kinds, prefix: str) -> None:
        names = [f"{prefix}_{at}" for at in range(len(kinds))]
        lines.append(f"[{', '.join(names)}] = {source}")
        for name, kind in zip(names, kinds, strict=True):
            kind, inner = kind if type(kind) is tuple else (kind, None)
            known[kind_name := f"type_of_{name}"] = kind
            require(f"type({name}) is not {kind_name}")
            if inner is not None:
                require(f"len({name}) != {len(inner)}")
                key.extend((kind_name, str(len(inner))))
                take(name, inner, name)
            elif kind in HANDLE_TYPES:
                key.append(f"signature := {SIGNATURE_OF.format(name)}")
                handles.append(name)
            elif kind is float:
                key.append(kind_name)
                floats.append(name)
            else:  # 1 and True are one dict key
                key.extend((name,) if kind is int else (kind_name, name))

    count = len(kinds) - len(keywords)
    require(f"len(args) != {count} or {'(*kwargs,) != keywords' if keywords else 'kwargs'}")
    take("args", kinds[:count], "arg")
    if keywords:
        take("kwargs.values()", kinds[count:], "option")
    if not handles:
        return None
    tuples = ["(" + "".join(f"{item}, " for item in some) + ")" for some in (key, handles, floats)]
    lines.append("return {}, signature.place, {}, {}".format(*tuples))
    head = ["def bind(otherwise):", "def read(function, args, kwargs):"]
    text = "\n  ".join([*head, *(f"  {line}" for line in lines), "return read"])
    exec(compile(text, __file__, "exec"), known)
    return known["bind"]  # type: ignore[no-any-return]
