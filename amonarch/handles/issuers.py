"""Writes the function that issues an op, or the few ops of a composite such as `linear`.

A loop over arguments, or one more call, costs a twentieth of what the whole op may. So the function
is straight-line code. Its text depends only on its form, of which a program has a few dozen.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from amonarch.controller.sites import caller, is_library
from amonarch.handles import scope
from amonarch.handles.backward import caller_in_backward
from amonarch.handles.handle import Handle, wrap
from amonarch.handles.issue import forget_constant
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import NEW_REF, NEW_REF_NAMES, Ref
from amonarch.handles.views import LONGEST_CHAIN, is_inference, overgrown, wrap_view
from amonarch.protocol.op_commands import pack_op
from amonarch.torch_compat.tensors import make_wrapper

_MANY_INPUTS = 16
_in_inference_mode = torch.is_inference_mode_enabled


class Issuer(Protocol):
    def __call__(
        self,
        handles: Sequence[Handle],
        scalars: list[object],
        shift: int = 0,
        generator: torch.Generator | None = None,
        skip: int = 4,
        shown_shift: int = 0,
        shell: Handle | None = None,
    ) -> object:
        """`shift` is added to a view's offset, and `shown_shift` to that which a global one shows.

        `skip` is for `caller`: so many frames are ours. `shell` is the view, if torch has taken it.
        """


class Made(NamedTuple):
    """A new tensor. For a view, the position of the input that it is one of, and its offsets."""

    signature: Signature
    source: int | None = None
    offset: int = 0
    shown_offset: int | None = None


class IssuerForm(NamedTuple):
    """Values are numbered: first the inputs, and then the results of each op in turn."""

    inputs: int
    #: For each op, the values that it reads, and how many results and scalars it has.
    ops: tuple[tuple[tuple[int, ...], int, int], ...]
    #: The values that get a handle, each with the input that it is a view of.
    handed: tuple[tuple[int, int | None], ...]
    #: The value that is returned. Otherwise `owner.returned(new handles, inputs)` is.
    returned: int | None
    #: Whether `owner` takes calls that need checks. Otherwise they return `None` and do nothing.
    checks: bool = False
    #: Whether the op takes `owner.seed(generator)`, and whether `owner.finish` follows it.
    random: bool = False
    finishes: bool = False
    #: The inputs that it writes.
    writes: tuple[int, ...] = ()


def issuer(
    place: Place,
    form: IssuerForm,
    owner: object,
    definitions: Iterable[Ref[Any]],
    made: Sequence[Made],
    constants: Iterable[object] = (),
) -> Issuer:
    """`made` follows `form.handed`. The scalars are the `constants`, unless `form.checks`."""
    flagged, fields = False, list[object]()
    for one in made:
        flagged |= one.signature.flagged
        fields += one.signature.arguments, *one
    controller = place.controller
    issue = controller.issue_wide if form.inputs >= _MANY_INPUTS else controller.issue
    return _binder(form, flagged)(
        *(owner, place.stream_name, place.lane, place.release, controller.new_id),
        issue if form.checks else controller.issue_all,
        *definitions,
        *fields,
        *constants,
    )


@functools.lru_cache(maxsize=256)
def _binder(form: IssuerForm, flagged: bool) -> Callable[..., Issuer]:
    names = ["owner", "stream", "lane", "release", "new_id", "issue"]
    names += _names("definition", range(len(form.ops)))
    names += [
        f"{field}{value}" for value, _ in form.handed for field in ("arguments", *Made._fields)
    ]
    if not form.checks:
        names += _names("scalar", range(sum(scalars for *_, scalars in form.ops)))
    lines = [
        f"def bind({', '.join(names)}):",
        "def run(handles, scalars, shift=0, generator=None, skip=4, shown_shift=0, shell=None):",
        *(f"  {line}" for line in _body(form, flagged)),
        "return run",
    ]
    known = {"Ref": Ref, "caller": caller, "make_wrapper": make_wrapper, "wrap": wrap}
    known |= {"current_scope": scope.current, "view": _view}
    known |= {"caller_in_backward": caller_in_backward, **NEW_REF_NAMES}
    known |= {"frame_at": sys._getframe, "is_library": is_library}
    exec(compile("\n  ".join(lines), __file__, "exec"), known)
    return known["bind"]  # type: ignore[return-value]


def _body(form: IssuerForm, flagged: bool) -> Iterator[str]:
    inputs, handed = range(form.inputs), dict(form.handed)
    yield f"{_listed('handle', inputs)} = handles"
    yield from (f"ref{at} = handle{at}._ref" for at in inputs)
    guarded = (f"(ref{at}.storage is not None and ref{at}.storage.guarded)" for at in inputs)
    tethered = (f"(ref{at}.storage is not None and ref{at}.storage.tether)" for at in form.writes)
    restricted = " or ".join(["(active := current_scope()).direct != stream", *guarded, *tethered])
    if form.checks:
        yield f"if checked := {restricted}: owner.check(handles)"
    else:
        yield f"if {restricted}: return None"

    for value in range(form.inputs, form.inputs + sum(results for _, results, _ in form.ops)):
        yield f"id{value} = new_id()"
        if value in handed:
            yield from _handing(value, handed[value], flagged)

    refs = _listed("ref", handed)
    # This spells out `caller`. A thread of autograd's has no frames but ours.
    site = [
        "try:",
        "  if active.backward: site = caller_in_backward(skip)",
        "  else:",
        "    frame = frame_at(skip - 1)",
        "    while is_library[(code := frame.f_code).co_filename]: frame = frame.f_back",
        "    site = code, frame.f_lasti",
        "except (ValueError, AttributeError): site = caller()",
    ]
    if form.checks:
        if form.finishes:
            yield f"seed = {'owner.seed(generator)' if form.random else None}"
        command = next(_commands(form))
        yield f"if checked: owner.submit({command}, handles, scalars, {refs})"
        yield "else:"
        yield from (f"  {line}" for line in (*site, f"issue(lane, {command}, site)"))
        if form.finishes:
            yield f"owner.finish(handles, {refs}, seed)"
    else:
        yield from (*site, f"issue(lane, ({', '.join(_commands(form))},), site, {len(form.ops)})")
    if form.returned is None:
        yield f"return owner.returned({_listed('handle', handed)}, handles)"
    else:
        yield f"return handle{form.returned}"


def _handing(value: int, source: int | None, flagged: bool) -> Iterator[str]:
    ref, handle = f"ref{value}", f"handle{value}"
    for line in NEW_REF:
        yield line.format(ref=ref, id=f"id{value}", signature=f"signature{value}")
    if source is not None:
        offsets = f"offset{value} + shift, shown_offset{value}, shown_shift"
        yield f"{handle} = view({ref}, watcher, handle{source}, {offsets}, shell)"
    elif flagged:
        yield f"{handle} = wrap({ref})"
    else:
        yield f"{handle} = make_wrapper(*arguments{value}); {handle}._ref = {ref}"
        yield f"{handle}._offset = {handle}._skew = {handle}._chain = 0"


def _commands(form: IssuerForm) -> Iterator[str]:
    """Each op, and the deletes of the values with no handle that it is the last to need."""
    values, scalars = itertools.count(form.inputs), itertools.count()
    last_read = {value: at for at, (reads, *_) in enumerate(form.ops) for value in reads}
    kept = {*range(form.inputs), *dict(form.handed)}
    for at, (reads, result_count, scalar_count) in enumerate(form.ops):
        results = [*itertools.islice(values, result_count)]
        numbers = itertools.islice(scalars, scalar_count)
        fields = pack_op(
            f"definition{at}.id",
            _names("id", results),
            [f"ref{value}.id" if value < form.inputs else f"id{value}" for value in reads],
            [f"scalars[{number}]" if form.checks else f"scalar{number}" for number in numbers],
            "seed" if form.random else None,
        )
        yield f"({', '.join(fields)},)"
        done = {value for value in (*reads, *results) if last_read.get(value, at) == at}
        yield from _names("id", sorted(done - kept))


def _names(prefix: str, numbers: Iterable[int]) -> list[str]:
    return [f"{prefix}{number}" for number in numbers]


def _listed(prefix: str, numbers: Iterable[int]) -> str:
    return f"[{', '.join(_names(prefix, numbers))}]"


def _view(
    ref: Ref[Signature],
    watcher: weakref.ref[Ref[Any]],
    base: Handle,
    offset: int,
    shown: int | None,
    shift: int,
    view: Any,
) -> Handle:
    """Half of all ops are views, so this spells out `admit` and the usual case of `wrap_view`."""
    if (storage := base._ref.storage) is None:
        storage = base._ref.shared_storage()
    ref.storage = storage
    storage.members[ref.id] = watcher
    if storage.guarded:
        forget_constant(ref)
    ref.offset = offset = offset + base._offset
    if shown is not None:
        shown += shift + base._offset + base._skew
    if view is not None:
        chain = base._chain + 2
    else:
        if storage.inference is None:
            storage.inference = is_inference(base)
        chain, signature = base._chain + 1, ref.signature
        if storage.inference is not _in_inference_mode() or signature.flagged:
            return wrap_view(ref, base, offset, shown)
        arguments: Any = signature.arguments
        if start := offset if shown is None else shown:
            arguments = [*arguments]
            arguments[2:4] = signature.whole.stride, start
        view = make_wrapper(*arguments)
    view._ref, view._offset, view._chain = ref, offset, chain
    view._skew = 0 if shown is None else shown - offset
    if chain >= LONGEST_CHAIN:
        overgrown.add(id(view))
    return view  # type: ignore[no-any-return]
