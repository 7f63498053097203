"""What members must agree on in a `torch.distributed` call. Gloo checks none of it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

POINT_TO_POINT = ("send", "recv", "recv_anysource")
_REDUCING = (
    *("allreduce", "allreduce_coalesced", "reduce"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)
SPLIT_BY_ROWS = ("alltoall_base", "all_to_all_single")
_ALL_TO_ALL = ("alltoall", *SPLIT_BY_ROWS)
_ROOTED = ("reduce", "broadcast", "gather", "scatter")
#: NCCL runs these as messages between pairs of members.
PAIRWISE = (*_ALL_TO_ALL, "gather", "scatter")
COLLECTIVES = (
    *_REDUCING,
    *_ALL_TO_ALL,
    *("broadcast", "barrier", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced"),
)


class Terms(NamedTuple):
    """`common` is the same for all members, and their `balance`s add up to zero.

    Their `shapes` agree too, but for 0: a flat buffer may stand for any shape of its size.
    `doing` says it all in words, and `op` names the reduction, if there is one.
    """

    doing: str
    common: str
    shapes: int = 0
    balance: int = 0
    op: str | None = None
    root: int | None = None

    def numbers(self) -> list[int]:
        return [digest(self.common), self.shapes, self.balance]


def fit_together(members: Iterable[Sequence[int]]) -> bool:
    """Given the `numbers` of each one's terms."""
    common, shapes, balances = zip(*members, strict=True)
    return len({*common}) == 1 and len({*shapes} - {0}) <= 1 and not sum(balances)


def digest(*parts: object) -> int:
    """Small enough that millions of them add up in an int64."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=5).digest(), "big")


def tensors_in(arguments: Sequence[object]) -> list[torch.Tensor]:
    """Each is a tensor, a list of them, or a list of lists. Unlike in a tree, repeats count."""
    for _ in range(2):
        arguments = [x for a in arguments for x in (a if isinstance(a, list | tuple) else [a])]
    return [t for t in arguments if isinstance(t, torch.Tensor) and t.layout is torch.strided]


def describe(tensors: Sequence[torch.Tensor], flat: bool = False) -> str:
    """Dimensions of size 1 are left out, since they cannot put an element in another's place."""
    return ", ".join(
        str(t.dtype).removeprefix("torch.")
        + str([n for n in ([t.numel()] if flat else t.shape) if n != 1] or [1])
        + ("" if t.is_cpu else f" on {t.device.type}")
        for t in tensors
    )


def terms_of(
    method: str,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    members: Sequence[int],
    index: int,
) -> Terms:
    """The group's methods take their options as one object, or singly."""
    given = [*args, *(kwargs[name] for name in sorted(kwargs, key=lambda n: "input" in n))]
    if method in _ALL_TO_ALL:
        return _all_to_all_terms(method, given, len(members), index)
    # Gloo checks the other argument against this one. Only the root has it, or its size is uneven.
    shared = {"gather": given[1:2], "scatter": given[:1], "reduce_scatter": given[1:2]}
    tensors, how, op, root = tensors_in(shared.get(method, given)), "", None, None
    if method in _REDUCING:
        ops = (getattr(option, "reduceOp", option) for option in given)
        kinds = (getattr(each, "op", each) for each in ops)
        op = next((kind.name for kind in kinds if type(kind) is dist.ReduceOp.RedOpType), "SUM")
        how += f" by {op}"
    if method in _ROOTED:
        roots = (getattr(option, "rootRank", option) for option in given)
        root = next((root for root in roots if isinstance(root, int)), 0)
        how += f" with root {members[root] if 0 <= root < len(members) else 'outside the group'}"
    shaped, flat = describe(tensors), describe(tensors, flat=True)
    doing = f"calls {method} of {shaped}{how}" if tensors else f"calls {method}{how}"
    return Terms(doing, method + flat + how, 0 if shaped == flat else digest(shaped), 0, op, root)


def _all_to_all_terms(method: str, given: Sequence[object], size: int, index: int) -> Terms:
    if method == "alltoall":
        received, sent = ([describe([t], True) for t in tensors_in([side])] for side in given[:2])
    else:
        splits = [*(each for each in given if isinstance(each, list | tuple)), (), ()]
        received, sent = (
            list(_parts(tensor, rows, size))
            for tensor, rows in zip(tensors_in(given), splits, strict=False)
        )
    balance = sum(digest(index, peer, part) for peer, part in enumerate(sent))
    balance -= sum(digest(peer, index, part) for peer, part in enumerate(received))
    doing = f"calls {method}, sending {', '.join(sent)} and expecting {', '.join(received)}"
    return Terms(doing, method, balance=balance)


def _parts(tensor: torch.Tensor, splits: Sequence[int], size: int) -> Iterator[str]:
    row = tensor.shape[1:].numel()
    for count in [rows * row for rows in splits] or [tensor.numel() // size] * size:
        yield f"{str(tensor.dtype).removeprefix('torch.')}[{count}]"
