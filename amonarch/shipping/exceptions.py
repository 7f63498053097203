"""Pickles an exception so that it loads on the other side, whatever its class does."""

from __future__ import annotations

import contextlib
import functools
import pickle

import cloudpickle

from amonarch.protocol.codec import CallWhenUnpickled


def text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


# The slot itself, which a subclass may hide behind a property or freeze.
_ARGS = vars(BaseException)["args"]


def pickle_error(error: BaseException) -> bytes:
    """Empty if it cannot be done. Many errors pickle, and then their constructor fails to load."""
    args = _ARGS.__get__(error)
    texts = tuple(map(text_of, args))
    bare = functools.partial(CallWhenUnpickled, _bare_error, type(error))
    for candidate in (error, bare(args, vars(error)), bare(texts, {})):
        with contextlib.suppress(Exception):
            payload: bytes = cloudpickle.dumps(candidate)
            if text_of(pickle.loads(payload)) == text_of(error):
                return payload
    return b""


def _bare_error(kind: type[BaseException], args: object, state: dict[str, object]) -> BaseException:
    """Made without its constructor."""
    error = kind.__new__(kind)
    _ARGS.__set__(error, args)
    vars(error).update(state)
    return error
