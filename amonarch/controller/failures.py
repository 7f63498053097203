"""Failures that workers reported: the line behind each, and whether the user has seen it."""

from __future__ import annotations

from amonarch.controller.sites import Site, describe, name_cells
from amonarch.errors import AmonarchError, RemoteException, WorkerLost
from amonarch.protocol.replies import LOST, Failure
from amonarch.shipping.exceptions import text_of
from amonarch.shipping.objects import fill

_REMEMBERED = 10_000
_UNSEEN_IN_FULL = 64
_BEFORE_RESTART = "Meshes without this rank still work; for the rest, `await mesh.restart()`."
_AFTER_RESTART = (
    "The worker has been replaced, but this needs a value that was lost with it. Overwrite a lost "
    "tensor whole, as load(..., into=) and copy_() do; make pipes and OpaqueRefs anew."
)


def _key(failure: Failure) -> tuple[int, int]:
    """One command that fails on several ranks is one failure."""
    return failure.ident, failure.step if failure.ident == LOST else 0


class Failures:
    def __init__(self) -> None:
        self._sites: dict[tuple[int, int], Site | None] = {}
        self._unseen: dict[tuple[int, int], tuple[Failure, Site | None]] = {}

    def note(self, failure: Failure, site: Site | None) -> None:
        key = _key(failure)
        if key in self._sites or not (site or failure.origin or failure.ident == LOST):
            return
        self._sites[key] = site
        if len(self._sites) > _REMEMBERED:
            del self._sites[next(iter(self._sites))]
        if len(self._unseen) >= _UNSEEN_IN_FULL:
            failure = failure._replace(text=failure.text[-200:], exception=b"")
        if len(self._unseen) < _REMEMBERED:
            self._unseen[key] = (failure, site)

    def reveal(self, failure: Failure) -> Site | None:
        """Marks the failure as seen."""
        _, site = self._unseen.pop(_key(failure), (failure, self._sites.get(_key(failure))))
        return site

    def first_unseen(self) -> Failure | None:
        return min((failure for failure, _ in list(self._unseen.values())), default=None)

    def take_unseen(self) -> list[tuple[Failure, Site | None]]:
        unseen, self._unseen = self._unseen, {}
        return [unseen[key] for key in sorted(unseen)]


def error_for(
    failure: Failure, site: Site | None, coords: str, replaced: bool = False
) -> AmonarchError:
    who = f"rank {failure.rank} ({coords})"
    if failure.ident == LOST:
        return WorkerLost(
            f"{who} {failure.text}\n{_AFTER_RESTART if replaced else _BEFORE_RESTART}", failure.rank
        )
    try:
        original = fill(failure.exception, ())
    except Exception:
        original = RuntimeError(failure.text.rstrip().rpartition("\n")[2])
    issued = describe(failure.origin or site or ())
    if failure.origin and site and issued != describe(site):
        issued += f"\nand replayed it at:\n{describe(site)}"
    summary = f"{type(original).__name__}: {text_of(original)}"
    text = f"{who} failed: {summary}\n\nThe controller issued the work at:\n{issued}"
    if failure.text.strip() != summary.strip():  # an op has no frames there
        text += f"\n\nOn the worker:\n{failure.text.rstrip()}"
    return RemoteException(name_cells(text), failure.rank, original)
