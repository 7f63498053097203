"""The tensor that users hold."""

from __future__ import annotations

import copy
import sys
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import numpy
import torch

from amonarch.api import addresses
from amonarch.dispatch.intercept import call_on_handles
from amonarch.dispatch.operators import WithOperators
from amonarch.dispatch.ops import dispatch
from amonarch.dispatch.special_ops import item, point_at
from amonarch.errors import LocalTensor, UsageError
from amonarch.functions.gradients import claim_gradient
from amonarch.handles.capture import open_capture
from amonarch.handles.handle import (
    OWN_ATTRIBUTES,
    Handle,
    place_of,
    ref_of,
    spread_of,
    whole_meta_of,
)
from amonarch.handles.spread import described, is_global
from amonarch.movement import borrow, collectives, transfers
from amonarch.movement.fetch import agreed_value, ready
from amonarch.movement.libraries import cannot_save
from amonarch.protocol.geometry import Dims
from amonarch.sharding import placing
from amonarch.torch_compat.dispatcher import Args, Kwargs, NoFunctionHooks, function_hooks_active
from amonarch.torch_compat.operators import OpOverload
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.tensors import TensorBase
from amonarch.torch_compat.views import loose, tie_loose_views

if TYPE_CHECKING:
    from amonarch.api.mesh import DeviceMesh
    from amonarch.api.stream import Stream

_GRAD = vars(TensorBase)["grad"]


class Tensor(WithOperators):
    """One value on each rank of `mesh`, or one value in parts, owned by `stream`.

    Await it to know that it is computed.
    """

    __torch_function__ = classmethod(call_on_handles)  # type: ignore[assignment]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        raise TypeError("make a remote tensor inside mesh.activate(), or with distribute()")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if loose:  # TorchScript and C++ extensions come here by no other hook
            tie_loose_views()
        return dispatch(op, args, kwargs or {}, None)

    @property
    def mesh(self) -> DeviceMesh:
        """The mesh whose ranks hold its values."""
        return cast("DeviceMesh", place_of(self).mesh)

    @property
    def stream(self) -> Stream:
        """The stream that owns it."""
        return cast("Stream", place_of(self).stream)

    @property
    def sharding(self) -> Mapping[str, int | str]:
        """For each mesh dimension, the tensor dimension that it splits, "partial" or "own".

        Those along which the ranks are known to be equal are left out.
        """
        return described(spread_of(self), self.mesh.names)

    def __await__(self) -> Generator[object, None, Self]:
        return ready(self).__await__()

    def local(self) -> Self:
        """Each rank's part, as a handle of its own. See `amonarch.local`."""
        return placing.local(self)

    def reduce(
        self,
        dims: Dims,
        reduction: str = "sum",
        scatter: bool = False,
        out: torch.Tensor | None = None,
        *,
        grad: str = "adjoint",
    ) -> Self:
        """Combines the values across `dims` of the mesh. See `amonarch.reduce`."""
        return collectives.reduce(self, dims, reduction, scatter, out, grad=grad)

    def reduce_(
        self, dims: Dims, reduction: str = "sum", scatter: bool = False, *, grad: str = "adjoint"
    ) -> Self:
        """`reduce`, in place."""
        return collectives.reduce(self, dims, reduction, scatter, self, grad=grad)

    def replicated(self, dims: Dims) -> Self:
        """The identity, whose backward sums the gradient across `dims`."""
        return collectives.replicated(self, dims)

    def to_mesh(self, mesh: DeviceMesh, stream: Stream | None = None) -> Self:
        """A copy on `mesh`. See `amonarch.to_mesh`."""
        return transfers.to_mesh(self, mesh, stream)

    def slice_mesh(
        self, shard: Mapping[str, int | slice] | None = None, /, **coords: int | slice
    ) -> transfers.MeshSlice[Self]:
        """This tensor on a part of its mesh. See `amonarch.slice_mesh`."""
        return transfers.slice_mesh(self, shard, **coords)

    def drop(self) -> None:
        """Frees this tensor and its views now."""
        borrow.drop(self)

    # Libraries read these all the time, and torch's own getters would pass through two hooks.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return ref_of(self).signature.size

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return ref_of(self).signature.meta.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return ref_of(self).signature.device

    def dim(self) -> int:
        return len(ref_of(self).signature.size)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(ref_of(self).signature.size)

    is_sparse = False

    @property
    def grad(self) -> torch.Tensor | None:
        if function_hooks_active():  # unless it is our own code that asks
            claim_gradient(self)
        with NoFunctionHooks():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        tie_loose_views()
        if function_hooks_active():
            claim_gradient(self)
        with NoFunctionHooks():
            _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __hash__(self) -> int:
        return id(self)

    # Torch's versions of the rest would read or copy the data that a handle does not have.

    @property
    def data(self) -> torch.Tensor:
        with NoFunctionHooks():
            return TensorBase.data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, Handle):
            raise LocalTensor(
                "the new `.data` of a remote tensor must be remote; upload it with distribute(), "
                "or write it with copy_()"
            )
        point_at(self, value)

    def data_ptr(self) -> int:
        """An address that tells aliases from other tensors. There is no memory behind it."""
        # If an RNN's weights seem distinct, it has cuDNN move them into one buffer, unseen by us.
        if sys._getframe(1).f_code.co_filename == torch.nn.modules.rnn.__file__:
            return 0
        return addresses.address_of(self)

    if hasattr(torch.Tensor, "const_data_ptr"):  # which torch 2.11 lacks
        const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        # Libraries ask this of each tensor before they save any, and so before they delete files.
        asker = sys._getframe(1).f_code
        if asker.co_name == "storage_size" and "safetensors" in asker.co_filename:
            raise cannot_save()
        return addresses.storage_of(self)

    def item(self) -> int | float | bool:
        if whole_meta_of(self).numel != 1:
            raise RuntimeError(
                f"a Tensor with {whole_meta_of(self).numel} elements cannot be converted to Scalar"
            )
        if (capture := open_capture()) and (number := capture.number_in(self)) is not None:
            return number
        return item(self)

    # `torch.tensor([a, b])` calls these with dispatch to Python switched off.

    def __float__(self) -> float:
        return float(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if whole_meta_of(self).numel != 1 or self.dtype.is_floating_point or self.dtype.is_complex:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(item(self))

    def _scalar(self) -> int | float | bool:
        if whole_meta_of(self).numel != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        return item(self)

    def tolist(self) -> list[Any]:
        return agreed_value(self, "tolist()").tolist()

    def numpy(self, *, force: bool = False) -> numpy.ndarray:
        """A copy, and so read-only: a write to it would not reach the workers."""
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError(
                "Can't call numpy() on Tensor that requires grad. "
                "Use tensor.detach().numpy() instead."
            )
        array = agreed_value(self, "numpy()").numpy()
        array.flags.writeable = False
        return array

    def __format__(self, spec: str) -> str:
        if whole_meta_of(self).shape:
            return object.__format__(self, spec)
        return format(item(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        meta, storage = whole_meta_of(self), ref_of(self).storage
        fields = [f"shape={meta.shape}", f"dtype={meta.dtype}", f"device={meta.device!r}"]
        fields += [f"mesh={self.mesh}", f"stream={self.stream.name!r}"]
        fields += [f"sharding={self.sharding}"] * is_global(spread_of(self))
        with local():
            fields += ["requires_grad=True"] * self.requires_grad
        fields += ["dropped"] * bool(storage and storage.dropped)
        return f"amonarch.Tensor({', '.join(fields)}; amonarch.show() has its values)"

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only leaf tensors can be deep-copied; use detach().clone()")
        with self.stream.activate():
            twin = self.detach().clone().requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        extras = {name: own for name, own in vars(self).items() if name not in OWN_ATTRIBUTES}
        vars(twin).update(copy.deepcopy(extras, memo))
        if not isinstance(self, torch.nn.Parameter):  # whose copy has no gradient in torch either
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __copy__(self) -> torch.Tensor:
        twin = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError(
            "a remote tensor holds no data, so it cannot be pickled or passed to torch.save(). "
            "Bring one rank's values here with fetch_shard() and save those, or have every worker "
            "write its own shard with amonarch.save()"
        )

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UsageError("a remote tensor has no memory here to share; use fetch_shard()")

    share_memory_ = __dlpack__

    def apply_(self, *args: object) -> NoReturn:
        raise UsageError(
            "a Python function cannot visit a remote tensor's elements from here; "
            "call apply_() or map_() inside a remote function"
        )

    map_ = map2_ = apply_  # type: ignore[assignment]
