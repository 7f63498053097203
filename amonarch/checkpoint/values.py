"""Trees as JSON. Tensors are left out, and a number stands in the place of each."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from amonarch.errors import UsageError

Path = tuple[Hashable, ...]

MAX_DEPTH = 64
# Python refuses to parse much longer integers.
_MAX_INT_BITS = 8192
# A dict takes quadratic time over keys with one hash, which integers can be chosen to have.
_MAX_EQUAL_HASHES = 64
# Places are held and hashed whole, so many tensors under one long path cost their product.
_MAX_PATH_WORDS = 1 << 22
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_MAPPING_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(value): value for value in vars(torch).values() if type(value) is torch.dtype}


def show(path: Path, root: str = "tree") -> str:
    return root + "".join(f"[{key!r:.80}]" for key in path)


def check_depth(path: Path, root: str = "tree") -> None:
    if len(path) > MAX_DEPTH:
        raise UsageError(
            f"{show(path[:4], root)}... contains itself, or is nested more than {MAX_DEPTH} deep; "
            "flatten it"
        )


def encode(value: Any, number: Callable[[torch.Tensor, Path], int], path: Path = ()) -> object:
    """Types must match exactly: a subclass would come back as something else than it was."""
    check_depth(path)
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return {"tensor": number(value, path)}
    if value is None or kind in (bool, str) or (kind is int and value.bit_length() < _MAX_INT_BITS):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is torch.dtype:
        return {"dtype": dtype_name(value)}
    if kind in (list, tuple):
        items = [encode(item, number, (*path, at)) for at, item in enumerate(value)]
        return items if kind is list else {"tuple": items}
    if kind in _MAPPING_TAGS:
        pairs = [
            [_encode_key(key, (*path, key)), encode(item, number, (*path, key))]
            for key, item in value.items()
        ]
        node: dict[str, object] = {_MAPPING_TAGS[kind]: pairs}
        # `load_state_dict` reads the versions of a module's layers from this attribute.
        if kind is OrderedDict and (versions := vars(value).get("_metadata")) is not None:
            node["metadata"] = encode(versions, _no_tensor, (*path, "_metadata"))
        return node
    remedy = (
        "save its state_dict()"
        if hasattr(kind, "state_dict")
        else "convert it to tensors, dicts, lists, tuples, numbers, strings or bytes"
    )
    raise UsageError(f"{show(path)} is a {kind.__name__} that a checkpoint cannot hold; {remedy}")


def _encode_key(key: Hashable, path: Path) -> object:
    node = encode(key, _no_tensor, path)
    if decode(node, _misplaced) != key:
        raise UsageError(f"{show(path)} has NaN in its key, so a load could not find it; rename it")
    return node


def _no_tensor(tensor: torch.Tensor, path: Path) -> int:
    raise UsageError(
        f"{show(path[:-1])} has a tensor in a key, which a checkpoint cannot hold; use names or "
        "numbers as keys"
    )


def decode(node: Any, tensor: Callable[[int, Path], object], path: Path = ()) -> Any:
    """Raises `ValueError` or `TypeError` for what `encode` could not have made."""
    if len(path) > MAX_DEPTH:
        raise ValueError("the tree is nested too deeply")
    match node:
        case None | bool() | int() | float() | str():
            return node
        case list():
            return [decode(item, tensor, (*path, at)) for at, item in enumerate(node)]
        case {"tuple": list(items)}:
            return tuple(decode(items, tensor, path))
        case {"tensor": int(number)}:
            return tensor(number, path)
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"dtype": str(name)} if name in DTYPES:
            return DTYPES[name]
    for tag in _MAPPINGS.keys() & node.keys():
        mapping, hashes = _MAPPINGS[tag](), Counter[int]()
        for key_node, item in node[tag]:
            key = decode(key_node, _misplaced, (*path, None))
            _count_hash(key, hashes)
            if key in mapping:
                raise ValueError(f"{show((*path, key))} is there twice")
            mapping[key] = decode(item, tensor, (*path, key))
        if tag == "ordered_dict" and "metadata" in node:
            mapping._metadata = decode(node["metadata"], _misplaced, (*path, "_metadata"))
        return mapping
    raise ValueError(f"{show(path)} is of an unknown kind, {list(node)!r:.80}")


def tensor_paths(tree: object) -> dict[Path, int]:
    """The number of the tensor at each place in an encoded tree that has one."""
    found: dict[Path, int] = {}
    hashes, words = Counter[int](), 0

    def note(number: int, path: Path) -> None:
        nonlocal words
        words += _words_in(path)
        if words > _MAX_PATH_WORDS:
            raise ValueError("the tree has too many tensors under keys so long or so deep")
        _count_hash(path, hashes)
        found[path] = number

    decode(tree, note)
    return found


def _words_in(path: Path) -> int:
    # With no call for each key, of which a hostile manifest has millions.
    parts: list[Hashable] = [path]
    for part in parts:
        if type(part) is tuple:
            parts += part
    return len(parts) + sum([part.bit_length() // 64 for part in parts if type(part) is int])


def _count_hash(key: Hashable, hashes: Counter[int]) -> None:
    hashes[code := hash(key)] += 1
    if hashes[code] > _MAX_EQUAL_HASHES:
        raise ValueError(f"the tree has more than {_MAX_EQUAL_HASHES} keys with one hash")


def _misplaced(number: int, path: Path) -> None:
    raise ValueError(f"{show(path[:-1])} has a tensor in a key")
