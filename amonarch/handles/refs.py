"""Values on the workers, and who may touch them. No I/O and no locks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch

from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import Site, describe
from amonarch.errors import Borrowed, Dropped, MutatingBorrow
from amonarch.handles.loans import LoanLife
from amonarch.protocol.metadata import Meta

S = TypeVar("S")

# Weak references remove themselves in C, so an op pays for one small object and no Python call.
_registry: set[weakref.ref[Ref]] = set()
_register, _unregister, _watch = _registry.add, _registry.discard, weakref.ref

#: `Ref.__init__` as lines for generated code, which cannot afford the call, and their globals.
NEW_REF = (
    "{ref} = blank(Ref); {ref}.id = {id}; {ref}.release = release",
    "{ref}.signature = {signature}; {ref}.storage = None",
    "register(watcher := watch({ref}, unregister))",
)
NEW_REF_NAMES = {
    **{"blank": object.__new__, "watch": _watch},
    **{"register": _register, "unregister": _unregister},
}


class Described(Protocol):
    """What a storage knows of a signature."""

    @property
    def meta(self) -> Meta: ...
    @property
    def whole(self) -> Meta: ...


class OpenBlock(Protocol):
    """What a storage knows of a `Capture`."""

    name: str
    site: Site

    @property
    def entries(self) -> Sequence[Entry]: ...
    @property
    def made(self) -> Container[int]: ...
    @property
    def kept(self) -> Container[int]: ...
    def is_anothers(self) -> bool: ...


class Tether(Protocol):
    """What a storage knows of its part in a view of a global tensor that had to be copied."""

    def prepare(self, steps: Sequence[Any]) -> Callable[[], None]:
        """Called on one of the steps' tethers before they are issued. Its result is, after."""


class Ref(Generic[S]):
    """Keeps one entry of the workers' tables alive.

    `storage` stays `None` until the value is aliased or restricted, which most never are.
    `signature` is a handle's `Signature`, a definition's `Spec`, and `None` for anything else.
    `offset` is a view's into its storage, and unset if 0.
    """

    __slots__ = ("__weakref__", "id", "offset", "release", "signature", "storage")
    offset: int

    def __init__(self, id: int, release: Callable[[int], None], signature: S) -> None:
        self.id = id
        self.release = release
        self.signature = signature
        self.storage: Storage | None = None
        _register(_watch(self, _unregister))

    def __del__(self) -> None:
        # The collector may call this halfway through encoding a batch:
        # a lock could deadlock there, and a send could reorder commands.
        try:
            if self.storage is not None:
                self.storage.members.pop(self.id, None)
            self.release(self.id)
        except AttributeError:  # Ctrl-C came before `__init__` ended
            pass

    def shared_storage(self) -> Storage:
        if self.storage is None:
            storage = Storage()
            signature: Any = self.signature
            storage.first = signature if hasattr(signature, "meta") else None
            storage.members[self.id] = _watch(self)
            self.storage = storage
        return self.storage


def live_refs() -> list[Ref]:
    """Those of every controller."""
    return [ref for watcher in _registry.copy() if (ref := watcher()) is not None]


class Storage:
    """A tensor and its aliases on one stream. Ops skip all checks unless it is `guarded`.

    `loans` are those made of it, and `loan` is the one through which this stream has it.
    `constant` is its value, if the controller knows it. `capture` is the open block that wrote it,
    and `readers` are those that read it. `pending` issues the command that makes it.
    `first` is the signature of the tensor that it was made for, which gives its size.
    `terms` says that an alias reads the terms of a partial value, which must then stay as they are.
    While it is `dormant`, its `tether` need only hear of writes.
    """

    __slots__ = (
        *("__weakref__", "capture", "constant", "dropped", "first", "guarded", "inference"),
        *("loan", "loans", "members", "pending", "readers", "terms", "tether", "dormant"),
    )

    def __init__(self) -> None:
        self.members: dict[int, weakref.ref[Ref]] = {}
        self.first: Described | None = None
        self.guarded = False
        self.inference: bool | None = None
        self.dropped: tuple[str, Site] | None = None
        self.loans: tuple[Loan, ...] = ()
        self.loan: Loan | None = None
        self.constant: torch.Tensor | None = None
        self.capture: OpenBlock | None = None
        self.readers: tuple[OpenBlock, ...] = ()
        self.pending: Callable[[], None] | None = None
        self.terms = self.dormant = False
        self.tether: Tether | None = None

    def admit(self, ref: Ref) -> None:
        ref.storage = self
        self.members[ref.id] = _watch(ref)

    def update(self, **fields: object) -> None:
        for name, value in fields.items():
            setattr(self, name, value)
        tethered = self.tether and not self.dormant
        self.guarded = bool(self._is_restricted() or tethered or self.constant is not None)

    def _is_restricted(self) -> object:
        return (
            self.dropped or self.loans or self.loan or self.capture or self.readers or self.pending
        )

    def is_only_known(self) -> bool:
        """Whether its `constant` is all that it is guarded for."""
        return self.constant is not None and not (self._is_restricted() or self.tether)

    def lend(self, loan: Loan) -> None:
        self.update(loans=(*self.loans, loan))

    def take_back(self, loan: Loan) -> None:
        self.update(loans=tuple(other for other in self.loans if other is not loan))

    def check_read(self, name: str) -> None:
        if self.dropped:
            why, site = self.dropped
            raise Dropped(f"{name} is gone: {why}\n{describe(site)}")
        for loan in self.loans:
            if loan.mutable:
                raise loan.still_out(name)

    def check_write(self, name: str) -> None:
        self.check_read(name)
        for loan in (*self.loans, self.loan):
            if loan is not None and not loan.mutable:
                raise MutatingBorrow(
                    f"{name} cannot be written while it is shared with stream "
                    f"{loan.borrower.stream!r}. Call drop() on the borrow first, or borrow with "
                    f"mutable=True and write there. It was borrowed at:\n{describe(loan.site)}"
                )


class Loan(LoanLife[Ref]):
    """`owned`, lent from one lane to another. `offer` and `end` are its refs on the two streams.

    `lent` is the ref that the borrower gets, and `capture` is the block in which it was made.
    `upstream` is the loan through which the owner has it, if it lends what it has borrowed.
    """

    def __init__(
        self, owned: Ref, owner: Lane, borrower: Lane, offer: Ref, end: Ref, lent: int, site: Site
    ) -> None:
        super().__init__(owned)
        self.owner = owner
        self.borrower = borrower
        self.offer = offer
        self.end = end
        self.lent = lent
        self.site = site
        self.mutable = False
        self.upstream = owned.shared_storage().loan
        self.capture: OpenBlock | None = None

    def still_out(self, name: str) -> Borrowed:
        return Borrowed(
            f"{name} is lent to stream {self.borrower.stream!r}. Call drop() on the borrow first, "
            f"or use the lent tensor on that stream. It was borrowed at:\n{describe(self.site)}"
        )
