"""Each rank's share of its host: a GPU, cores and a local rank. No I/O."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping

from amonarch.protocol.supervision import Join


def free_gpu(join: Join, taken: set[str]) -> int | None:
    """By UUID, since a scheduler may show each process its own GPU as number 0."""
    preferred = [] if join.local_rank is None else [join.local_rank]
    for index in (*preferred, *range(len(join.gpus))):
        if index < len(join.gpus) and join.gpus[index] not in taken:
            return index
    return None


def neighbours(rank: int, joins: Mapping[int, Join]) -> list[int]:
    """The ranks on the same host, itself among them."""
    own = joins[rank]
    return sorted(r for r, j in joins.items() if (j.host, j.address) == (own.host, own.address))


def local_rank(rank: int, joins: Mapping[int, Join]) -> int:
    given = joins[rank].local_rank
    return neighbours(rank, joins).index(rank) if given is None else given


def threads(rank: int, joins: Mapping[int, Join]) -> int:
    own = joins[rank]
    cores = set(own.cores)
    rivals = sum(j.host == own.host and not cores.isdisjoint(j.cores) for j in joins.values())
    return max(1, len(cores) // max(1, rivals))


def unreachable(join: Join, others: Mapping[int, Join]) -> str | None:
    """Why this worker's groups could never connect, if that is plain from the addresses."""

    def is_loopback(join: Join) -> bool:
        return ipaddress.ip_address(join.address).is_loopback

    for rank, other in others.items():
        if join.host != other.host and (is_loopback(join) or is_loopback(other)):
            return (
                f"it has address {join.address} on host {join.host}, and rank {rank} has "
                f"{other.address} on {other.host}, so one cannot reach the other; connect through "
                "an address that all hosts share, or choose an --interface"
            )
    return None
