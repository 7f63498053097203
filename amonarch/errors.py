"""The error classes. All of them pickle, and each message says what to do next."""

from __future__ import annotations

import contextlib
import functools
import pickle
import types
from typing import Any, ClassVar


class AmonarchError(Exception):
    """The base of every error that amonarch raises."""


class UsageError(AmonarchError, TypeError):
    """A call was refused before anything was sent. The mesh is still usable."""

    code: ClassVar[str] = ""

    def __str__(self) -> str:
        text = super().__str__()
        return f"{self.code}: {text}" if self.code else text


class LocalTensor(UsageError):
    """A local tensor was mixed with remote ones.

    Upload it::

        y = x + distribute(local, x.mesh)
    """

    code = "LOCAL_TENSOR"


class WrongMesh(UsageError):
    """Tensors of different meshes met in one call.

    Move one::

        z = x + y.to_mesh(x.mesh)
    """

    code = "WRONG_MESH"


class WrongStream(UsageError):
    """A tensor was used on a stream that does not own it.

    Borrow it::

        lent, borrow = comms.borrow(grad)
        with borrow, comms.activate():
            total = lent.reduce("dp")
    """

    code = "WRONG_STREAM"


class Dropped(UsageError):
    """A tensor was used after it was freed. Drop it later, or keep a `clone()`."""

    code = "DROPPED"


class Borrowed(UsageError):
    """A tensor was touched while another stream holds it. Call `borrow.drop()` first."""

    code = "BORROWED"


class MutatingBorrow(UsageError):
    """A tensor was written during a shared borrow. End it, or borrow with `mutable=True`."""

    code = "MUTATING_BORROW"


class RequiresGrad(UsageError):
    """A call would cut the gradient. Use `torch.no_grad()`, `detach()` or an autograd function."""

    code = "REQUIRES_GRAD"


class NoValues(UsageError):
    """A value was read where none is computed, as on a simulated mesh.

    Wait without reading::

        await loss
    """

    code = "NO_VALUES"


class Deadlock(AmonarchError):
    """Simulated streams wait for each other in a cycle. Issue one side's work earlier."""


class RanksDisagree(AmonarchError):
    """One value was needed and ranks differ. Reduce it, or branch inside a remote function."""


class WouldDeadlock(AmonarchError):
    """A thread was about to block on something that only that thread can finish. Await it."""


class MeshClosed(AmonarchError):
    """The mesh was closed. Fetch what you need before closing, or start a new mesh."""


class WorkerLost(AmonarchError):
    """A worker died, fell silent or could not start. Meshes without it still work."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank

    def __str__(self) -> str:
        return str(self.args[0])


class CheckpointError(AmonarchError, ValueError):
    """A checkpoint is damaged, too new, or does not fit the mesh or tree that it is loaded into."""


class RemoteException(AmonarchError):
    """Code failed on a worker. `exception` is the original, and `rank` is where it ran."""

    rank: int
    exception: BaseException
    _text: str
    #: The debugger of the mesh that raised it, and the failure as that knows it.
    _origin: tuple[Any, object] | None = None

    def __new__(cls, text: str, rank: int, exception: BaseException) -> RemoteException:
        original: Any = type(exception)
        # The excluded classes steer control flow: they would end the awaiting task or its loop.
        if issubclass(original, Exception) and not issubclass(
            original, StopIteration | StopAsyncIteration | RemoteException
        ):
            with contextlib.suppress(Exception):
                parts = exception.args if isinstance(exception, ExceptionGroup) else ()
                error = original.__new__(_also(original), *parts)
                vars(error).update(vars(exception))
                for name in dir(original):  # built-in errors keep their details in slots
                    if isinstance(getattr(original, name, None), types.MemberDescriptorType):
                        with contextlib.suppress(AttributeError, TypeError):
                            setattr(error, name, getattr(exception, name))
                return error
        return super().__new__(cls)

    def __init__(self, text: str, rank: int, exception: BaseException) -> None:
        with contextlib.suppress(Exception):
            self.args = exception.args
        self._text = text
        self.rank = rank
        self.exception = exception

    def __str__(self) -> str:
        return self._text

    def post_mortem(self) -> Any:
        """A `Future` of a `DebugSession` in the frame that raised, while the worker keeps it."""
        if self._origin is None:
            raise UsageError(
                "this error has no mesh to ask: it was copied, or raised at close. "
                "Await the failed work and call post_mortem() on the error that this raises"
            )
        return self._origin[0].post_mortem(self._origin[1])

    def __repr__(self) -> str:
        return f"RemoteException(rank={self.rank}, exception={self.exception!r})"

    def __reduce__(self) -> tuple[object, ...]:
        exception = self.exception
        try:
            pickle.loads(pickle.dumps(exception))
        except Exception:
            exception = RuntimeError(f"{type(exception).__name__}: {exception}")
        return RemoteException, (self._text, self.rank, exception)


def offer_post_mortem(error: RemoteException, observer: object, failure: object) -> None:
    error._origin = observer, failure


def origin_of_error(error: BaseException) -> tuple[object, object] | None:
    """What `offer_post_mortem` was given."""
    return error._origin if isinstance(error, RemoteException) else None


@functools.lru_cache(maxsize=256)
def _also(original: Any) -> Any:
    """A class that is both a `RemoteException` and `original`."""
    # The original may be frozen, or have read-only properties under the names that we set.
    namespace = {
        "__module__": __name__,
        "__setattr__": BaseException.__setattr__,
        "__delattr__": BaseException.__delattr__,
        "args": BaseException.args,
        **dict.fromkeys(("rank", "exception", "_text")),
    }
    return type("RemoteException", (RemoteException, original), namespace)
