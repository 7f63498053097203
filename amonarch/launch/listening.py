"""Workers on any host, whose supervisors somebody else starts."""

from __future__ import annotations

import dataclasses
import ipaddress
import logging
import os
import secrets
import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence

import anyio
import torch

from amonarch.controller.relays import Relay
from amonarch.launch import placement
from amonarch.launch.door import Door, Entrant
from amonarch.launch.opening import Opening
from amonarch.launch.options import Options
from amonarch.launch.supervision import Supervised, SupervisorLine
from amonarch.protocol.geometry import Layout
from amonarch.protocol.supervision import Admit, Ask, ForRelay, Join, Ping, Versions
from amonarch.protocol.versions import versions
from amonarch.transport.link import Link, LinkError

_log = logging.getLogger("amonarch")
_JOINING_PATIENCE = 60.0
_RIVAL_PATIENCE = 4.0


def listen_mesh(
    address: str,
    sizes: Mapping[str, int] | None = None,
    *,
    key: str | bytes,
    interface: str | None = None,
    ports: Iterable[int] | None = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    stall_after: float = 60.0,
    lost_after: float = 30.0,
    start_timeout: float = 600.0,
    **dims: int,
) -> Opening:
    """A mesh of the workers that you start with `amonarch worker --connect ADDRESS`.

    The other options are those of `local_mesh`.

    Args:
        address: Where to listen, as `HOST:PORT` or `tcp://HOST:PORT`, with an IPv6 host in
            brackets. `0.0.0.0` is every interface. With port 0 any free port is taken, and the
            result's `address` tells which before you enter the block.
        key: A long random secret, equal to the workers' `AMONARCH_KEY`.
        interface: The network on which workers reach each other, such as "eth1". It also sets
            `NCCL_SOCKET_IFNAME`. The default is that of `GLOO_SOCKET_IFNAME`, or else the one
            that reaches the controller.
        ports: Where to listen for the workers' own links, which take one port each, such as
            `range(29601, 29700)`. By default, any.
    """
    options = Options(device, threads, stall_after, lost_after, start_timeout)
    layout = layout_for(sizes, dims)
    launcher = Listening(len(layout.ranks), options, address, key, interface, ports)
    return Opening(layout, launcher, options, launcher.address)


def layout_for(sizes: Mapping[str, int] | None, dims: Mapping[str, int]) -> Layout:
    if not (sizes or dims):
        raise ValueError("say how many workers to wait for, with dimensions such as dp=8")
    return Layout.of({**(sizes or {}), **dims})


@dataclasses.dataclass
class _Guest:
    """A rank whose supervisor was let in. It keeps its `gpu` from one worker to the next."""

    line: SupervisorLine
    join: Join
    stay: anyio.CancelScope
    gpu: int | None = None


class Listening(Supervised):
    def __init__(
        self,
        size: int,
        options: Options,
        address: str,
        key: str | bytes,
        interface: str | None,
        ports: Iterable[int] | None,
    ) -> None:
        super().__init__(size, options)
        if not isinstance(key, str | bytes) or not key:
            raise ValueError("`key` must be a secret string; make one with secrets.token_hex()")
        if interface is not None and not isinstance(interface, str):
            raise TypeError(f"`interface` is a name such as 'eth0', not {interface!r}")
        self.device = ""  # until all have joined
        self.guests: dict[int, _Guest] = {}
        #: The lines of supervisors that may yet open a relay.
        self._tickets: dict[str, SupervisorLine] = {}
        self._interface = interface
        self._ports = _checked_ports(ports, size)
        path = [os.path.abspath(entry) for entry in sys.path]
        self._admit = Admit(min(options.lost_after, 1e8), path, os.getcwd())
        self.refusals: deque[str] = deque(maxlen=8)
        self._door = Door(address, key)
        self.address = self._door.address

    def shared_memory(self, rank: int) -> None:
        pass

    def start(self, rank: int, link: Link) -> None:
        # Each link has a secret of its own, so nothing from an earlier worker or mesh can enter.
        secret = secrets.token_hex(32)
        for _ in self._ports.copy():
            self._ports.rotate(-1)
            try:
                port = link.listen_secured(self._door.host, self._ports[-1], secret)
            except LinkError:
                continue
            self.post(rank, str(port), secret)
            self._fill_vacancies()
            return
        self.post(rank, "")
        self.exited(rank, f"found no free port among the {len(self._ports)} of `ports`,")

    async def run(self) -> None:
        await self._door.serve(self._receive, self._wrong_key)

    def absence(self, ranks: Sequence[int]) -> str:
        absent = [rank for rank in ranks if rank not in self.guests]
        advice = [
            f"Start each with `amonarch worker --connect {self.address} --rank N`, and the key "
            "in AMONARCH_KEY; or raise start_timeout."
            if absent
            else "Their supervisors are here, so a firewall may be closing the links' `ports`."
        ]
        if absent and ipaddress.ip_address(self._door.host).is_loopback:
            advice.append(f"It listens on {self._door.host}, which no other host can reach.")
        return "\n".join([*advice, *self.refusals])

    def awaited(self, ranks: Sequence[int]) -> Sequence[int]:
        return [rank for rank in ranks if rank not in self.guests] or ranks

    async def _receive(self, entrant: Entrant) -> None:
        line = SupervisorLine(entrant, self.options.lost_after)
        with anyio.fail_after(_JOINING_PATIENCE):
            greeting = await line.receive()
            if isinstance(greeting, ForRelay) and greeting.ticket in self._tickets:
                await line.send(Ping())
                if (owner := self._tickets.pop(greeting.ticket, None)) is not None:
                    owner.relay = Relay(entrant.detach())
                return
        if not isinstance(greeting, Versions) or [*map(type, greeting)] != [int, dict]:
            return
        ticket = secrets.token_hex()
        try:
            if (refusal := _mismatch(greeting.versions)) is None:
                self._tickets[ticket] = line
                joins = await self._interview(line, ticket)
                if (refusal := self._objection(joins)) is None:
                    await self._host(line, joins)
                    return
            self._note(f"A worker for rank {greeting.rank} was refused: {refusal}")
            await line.dismiss(refusal)
        finally:
            self._tickets.pop(ticket, None)
            if line.relay is not None:
                line.relay.close()

    async def _interview(self, line: SupervisorLine, ticket: str) -> dict[int, Join]:
        joins: dict[int, Join] = {}
        with anyio.fail_after(_JOINING_PATIENCE):
            await line.send(Ask(self._interface, ticket))
            while isinstance(join := await line.receive(), Join) and join.rank not in joins:
                joins[join.rank] = join
                if len(joins) >= join.workers:
                    await self._hear_from_holders(joins)
                    return joins
        raise ValueError(f"a supervisor that was joining sent {type(join).__name__}")

    async def _hear_from_holders(self, ranks: Collection[int]) -> None:
        """A successor is no duplicate if the supervisor before it is about to be given up."""
        with anyio.move_on_after(_RIVAL_PATIENCE):
            while any(rank in self.guests and self.guests[rank].line.silence for rank in ranks):
                await anyio.sleep(0.05)

    async def _host(self, line: SupervisorLine, joins: Mapping[int, Join]) -> None:
        stay = anyio.CancelScope()
        displaced = {self.guests[rank].stay for rank in joins if rank in self.guests}
        self.guests |= {rank: _Guest(line, join, stay) for rank, join in joins.items()}
        # Those had no workers for these ranks. They leave unless they serve others.
        for scope in displaced - {guest.stay for guest in self.guests.values()}:
            scope.cancel()
        line.order(self._admit)
        try:
            with stay:
                self._fill_vacancies()
                await line.attend(self.heard, until_silent=True)
                silent = f"was silent for {self.options.lost_after:g} s (lost_after)"
                self.guests = {r: g for r, g in self.guests.items() if g.line is not line}
                for post in map(self.posts.__getitem__, joins):
                    if post.line is line and post.pid is None and not post.over:
                        post.line = None  # it never took the order, which waits for its successor
                self.line_cut(line, silent if line.is_silent else "lost its supervisor")
                return
        except BaseException:
            await line.dismiss()
            raise
        await line.dismiss()

    def _objection(self, joins: Mapping[int, Join]) -> str | None:
        for rank, join in joins.items():
            if not 0 <= rank < self.size:
                asked = f", and it asks for rank {rank}" * (len(joins) > 1)
                return f"the mesh has ranks 0 to {self.size - 1}{asked}; start {self.size} workers"
            if rank in self.guests and not self.posts[rank].over:
                holder = self.guests[rank].join
                return (
                    f"pid {join.pid} on {join.host} asks for rank {rank}, which pid {holder.pid} "
                    f"on {holder.host} has; give each worker a rank of its own"
                )
        others = {rank: guest for rank, guest in self.guests.items() if rank not in joins}
        their_joins = {rank: guest.join for rank, guest in others.items()}
        if "cuda" in (self.device, self.options.device):
            gpus = _assign_gpus({**their_joins, **joins}, others)
            if None in gpus.values():
                return (
                    f"the mesh is on CUDA, and of the {len(join.gpus)} GPUs that it sees on "
                    f"{join.host} none is free; start fewer workers there, or pass device='cpu'"
                )
        return placement.unreachable(join, their_joins)

    def _fill_vacancies(self) -> None:
        """The first workers wait for each other, since their shares depend on who else comes."""
        if not self.device and len(self.guests) < self.size:
            return
        joins = {rank: guest.join for rank, guest in self.guests.items()}
        gpus = _assign_gpus(joins, self.guests)
        possible = "cpu" if None in gpus.values() else "cuda"
        self.device = self.device or str(self.options.device or possible)
        for rank in self.vacant():
            if guest := self.guests.get(rank):
                guest.gpu = gpus[rank] if self.device == "cuda" else None
                self.order_start(
                    *(rank, guest.line, guest.join.host),
                    local_rank=placement.local_rank(rank, joins),
                    local_size=len(placement.neighbours(rank, joins)),
                    host=guest.join.address,
                    gpu=guest.gpu,
                    threads=self.options.threads or placement.threads(rank, joins),
                )

    def _wrong_key(self, peer: str) -> None:
        self._note(f"A peer at {peer} was turned away, since it does not hold the key.")

    def _note(self, refusal: str) -> None:
        if refusal not in self.refusals:
            self.refusals.append(refusal)
            _log.warning("amonarch: %s", refusal)


def _assign_gpus(joins: Mapping[int, Join], guests: Mapping[int, _Guest]) -> dict[int, int | None]:
    gpus: dict[int, int | None] = {r: g.gpu for r, g in guests.items() if g.gpu is not None}
    taken = {joins[rank].gpus[gpu] for rank, gpu in gpus.items() if gpu is not None}
    for rank in sorted(joins.keys() - gpus.keys()):
        gpu = gpus[rank] = placement.free_gpu(joins[rank], taken)
        if gpu is not None:
            taken.add(joins[rank].gpus[gpu])
    return gpus


def _mismatch(theirs: Mapping[str, str]) -> str | None:
    differences = [
        f"{name} {theirs.get(name)} and the controller {ours}"
        for name, ours in versions().items()
        if theirs.get(name) != ours
    ]
    if differences:
        return f"it has {'; and '.join(differences)}. Install the same versions on both"
    return None


def _checked_ports(ports: Iterable[int] | None, size: int) -> deque[int]:
    if ports is None:
        return deque([0])
    listed = list(ports) if isinstance(ports, Iterable) else [0]
    if not all(type(port) is int and 0 < port < 65536 for port in listed):
        raise ValueError(f"`ports` is a range of ports, such as range(29601, 29700), not {ports!r}")
    if len(set(listed)) < size:
        raise ValueError(f"{size} workers need {size} ports, and `ports` has {len(set(listed))}")
    return deque(listed)
