"""Views that had to be copied, and that behave as views all the same.

Such a view lies on a mirror: a copy of its source, in another spread. A write to the mirror is
carried back to the source at once. A write to the source makes the mirror stale, and it is made
anew when it is next read.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from amonarch.errors import UsageError
from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, offset_of, ref_of, shown_offset_of, whole_meta_of, wrap
from amonarch.handles.issue import check_access, forget_constant, submit
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref
from amonarch.handles.views import is_inference, wrap_view
from amonarch.protocol.commands import Lend, Replay, Restride
from amonarch.sharding.ops.moving import store
from amonarch.torch_compat.dispatcher import NoFunctionHooks

#: Takes the mirror and its source, and overwrites one of them.
Carry = Callable[[Handle, Handle], object]

_VIEW = "a view across the split of a global tensor, which lies in a copy"
_INSTEAD = "Write through the tensor itself, as in `x[index] = value`, or clone() the view"


class Source:
    """The tether of a storage that has mirrors."""

    def __init__(self) -> None:
        self.mirrors: weakref.WeakSet[Mirror] = weakref.WeakSet()

    def lineage(self) -> list[Source]:
        """This one, its source, and so on."""
        return [self]

    def outdate(self) -> None:
        for mirror in self.mirrors:
            mirror.stale = True
            mirror.outdate()

    def prepare(self, steps: Sequence[Step]) -> Callable[[], None]:
        read = _tethered([ref for step in steps for ref in step.reads])
        written = _tethered([ref for step in steps for ref in step.writes])
        for tether, ref in read.items():
            if isinstance(tether, Mirror) and not tether.busy:
                tether.check(steps, [*written])
                tether.refresh(ref)
            elif not isinstance(tether, Mirror) and not tether.mirrors:
                ref.shared_storage().update(tether=None)

        def finish() -> None:
            for tether, ref in written.items():
                tether.outdate()
                if isinstance(tether, Mirror) and not tether.busy:
                    tether.write_back(ref)

        return finish


class Mirror(Source):
    """It holds no ref of its own storage, which would then live until a garbage collection."""

    def __init__(self, copy: Handle, source: Handle, pull: Carry, push: Carry) -> None:
        super().__init__()
        storage = ref_of(source).shared_storage()
        # The user's handle may be pointed elsewhere later.
        self.source = wrap_view(ref_of(source), source, offset_of(source), shown_offset_of(source))
        self.stale = self.busy = False
        self._signature, self._offset = ref_of(copy).signature, offset_of(copy)
        self._pull, self._push = pull, push
        self._made_in = open_capture()
        self._parent = storage.tether if isinstance(storage.tether, Source) else Source()
        self._parent.mirrors.add(self)
        storage.update(tether=self._parent)
        ref_of(copy).shared_storage().update(tether=self, inference=is_inference(source))

    def lineage(self) -> list[Source]:
        return [self, *self._parent.lineage()]

    def check(self, steps: Sequence[Step], written: list[Source]) -> None:
        """Refuses the steps, which read this mirror, if it could not stay true to its source."""
        root, is_written = self.lineage()[-1], self in written
        if any(other is not self and other.lineage()[-1] is root for other in written):
            if is_written:
                _refuse("is written by one call together with other parts of that tensor")
            if any(type(step.command) is Replay for step in steps):
                _refuse_in_recording("is used by a compiled function that writes that tensor")
        if not is_written:
            return
        if self._push is _severed:
            _severed()
        if any(type(step.command) is Lend for step in steps):
            _refuse("cannot be borrowed with mutable=True")
        if self.is_older_than_recording():
            _refuse_in_recording("was made outside the compiled function that writes it")
        whole = whole_meta_of(self.source)
        if whole.extent < whole.numel or (0 in whole.stride and not whole.is_dense):
            _refuse("cannot be written, as the tensor repeats its elements")
        with NoFunctionHooks():
            check_access([self.source], ["the tensor behind this view"], [0])

    def refresh(self, member: Ref[Signature]) -> None:
        if not self.stale:
            return
        capture = open_capture()
        if capture is not None and self.is_older_than_recording():
            lineage = self.lineage()
            if any(storage and storage.tether in lineage for storage in capture.written):
                _refuse_in_recording("is used by a compiled function that writes that tensor")
            with scope.changed(capture=None):
                return self.refresh(member)
        with self._carrying():
            self._pull(view_of(member, self._signature, self._offset), self.source)
        if capture is not None:
            capture.undo.append(functools.partial(setattr, self, "stale", True))

    def write_back(self, member: Ref[Signature]) -> None:
        with self._carrying():
            self._push(view_of(member, self._signature, self._offset), self.source)

    @contextlib.contextmanager
    def _carrying(self) -> Iterator[None]:
        self.busy = True
        try:
            # The stream is the mirror's own, even where a fetch on another one set this off.
            with NoFunctionHooks(), scope.changed(stream=self._signature.place.stream_name):
                yield
            self.stale = False
        finally:
            self.busy = False

    def is_older_than_recording(self) -> bool:
        capture = open_capture()
        return capture is not None and capture.recording and self._made_in is not capture


def _tethered(refs: Sequence[Ref]) -> dict[Source, Ref]:
    tethers = ((ref.storage and ref.storage.tether, ref) for ref in refs)
    return {tether: ref for tether, ref in tethers if isinstance(tether, Source)}


def _refuse(what: str) -> NoReturn:
    raise UsageError(f"{_VIEW}, {what}. {_INSTEAD}")


def _refuse_in_recording(what: str) -> NoReturn:
    raise UsageError(f"{_VIEW}, {what}. Take the view inside the function, or clone() it")


def _severed(*handles: Handle) -> NoReturn:
    raise UsageError(
        f"{_VIEW}, was returned by a compiled function. So it cannot be written, nor read after "
        "that tensor has been. Take the view outside the function, or return a clone()"
    )


def mirror(copy: Handle, source: Handle) -> None:
    """Notes that `copy` has the value of `source`, and that views of it stand for views of that."""
    if ref_of(copy).shared_storage() is not ref_of(source).storage:
        Mirror(copy, source, lambda c, s: store([c], [s]), lambda c, s: store([s], [c]))


def sever(view: Handle, source: Handle) -> None:
    """For a view whose way back to `source` is not known. What would need that way is refused."""
    if ref_of(view).shared_storage().tether is None:
        Mirror(view, source, _severed, _severed)


def root_of(handle: Handle) -> Handle:
    """The tensor that a view's mirror, if it has one, goes back to in the end."""
    while (storage := ref_of(handle).storage) and isinstance(storage.tether, Mirror):
        handle = storage.tether.source
    return handle


def refuse_in_recording(view: Handle) -> None:
    """A replay could not find the tensor behind another view than the one that was recorded."""
    tether = ref_of(view).shared_storage().tether
    if isinstance(tether, Mirror) and tether.is_older_than_recording():
        _refuse_in_recording("was made outside the compiled function that restrides it")


def refresh(ref: Ref[Signature]) -> None:
    if ref.storage is not None and isinstance(ref.storage.tether, Mirror):
        ref.storage.tether.refresh(ref)


def view_of(member: Ref[Signature], signature: Signature, offset: int) -> Handle:
    """Any tensor on the storage of `member`."""
    place = signature.place
    ref = place.ref_for(signature)
    member.shared_storage().admit(ref)
    forget_constant(ref)
    command = Restride((member.id,), (ref.id,), signature.meta, offset)
    submit(place.controller, [Step(place.lane, command, [member], results=[ref])])
    handle: Handle = wrap(ref, offset)
    return handle
