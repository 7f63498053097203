"""Stand-ins for torch's composite ops that touch a tensor's memory, which a handle does not have.

They are kernels and not routes of `intercept`, since those are not consulted during backward or
inside another torch function, and a call that slipped by would read a null pointer.
"""

from __future__ import annotations

import functools
from typing import TypeVar

import torch

from amonarch.errors import LocalTensor, UsageError
from amonarch.handles.handle import Handle, place_of
from amonarch.movement.fetch import agreed_value
from amonarch.movement.upload import upload
from amonarch.shipping import trees
from amonarch.torch_compat.dispatcher import SUBCLASS_KEY, Function
from amonarch.torch_compat.operators import OpOverload, schema_of
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.task_modes import local

aten = torch.ops.aten

T = TypeVar("T")


def _replace(op: OpOverload, stand_in: Function) -> None:
    """`stand_in` takes torch's own kernel, and then the op's arguments."""
    original = torch.library.get_kernel(op, SUBCLASS_KEY)

    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        usual = functools.partial(original.call_boxed, keys)
        if trees.find((args, kwargs), Handle):
            return stand_in(usual, *args, **kwargs)
        return usual(*args, **kwargs)

    Patch.HOST_READS.override(op, SUBCLASS_KEY, kernel)


def _here(tensor: T, what: str) -> T | torch.Tensor:
    return agreed_value(tensor, what) if isinstance(tensor, Handle) else tensor


def _reading(op: OpOverload, name: str) -> Function:
    """Fetches the one argument that the op reads."""
    at = [argument.name for argument in schema_of(op).arguments].index(name)

    def stand_in(usual: Function, *args: object, **kwargs: object) -> object:
        value = _here(args[at], f"argument {name!r} of {op}")
        return usual(*args[:at], value, *args[at + 1 :], **kwargs)

    return stand_in


def _pack(
    usual: Function, padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool
) -> object:
    """Packs the rows' numbers here, and then picks those rows. `batch_sizes` stays local."""
    lengths = _here(lengths, "the lengths of pack_padded_sequence()")
    if not isinstance(padded, Handle):
        return usual(padded, lengths, batch_first)
    steps = padded.shape[:2]
    with local():
        numbers = torch.arange(steps.numel(), device="cpu").view(steps)
        rows, batch_sizes = aten._pack_padded_sequence(numbers, lengths, batch_first)
    return padded.flatten(0, 1)[rows], batch_sizes


def _pad(
    usual: Function,
    data: torch.Tensor,
    batch_sizes: torch.Tensor,
    batch_first: bool,
    padding: float,
    total_length: int,
) -> object:
    batch_sizes = _here(batch_sizes, "the batch sizes of a PackedSequence")
    with local():
        if not isinstance(data, Handle):
            return aten._pad_packed_sequence(data, batch_sizes, batch_first, padding, total_length)
        numbers = torch.arange(data.shape[0], device="cpu")
        rows, lengths = aten._pad_packed_sequence(
            numbers, batch_sizes, batch_first, data.shape[0], total_length
        )
    padded = torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])[rows]
    return padded, upload(place_of(data), lengths, "cpu")


def _ctc_loss(
    usual: Function, log_probs: object, targets: object, *rest: object, **kwargs: object
) -> object:
    """Torch reads lengths through a pointer, unless they are on the device of a subclass."""
    if not isinstance(log_probs, Handle):
        return usual(log_probs, targets, *rest, **kwargs)
    device, lengths = log_probs.device, rest[:2]
    if all(isinstance(given, Handle) and given.device == device for given in lengths):
        return usual(log_probs, targets, *rest, **kwargs)

    def beside(given: object) -> torch.Tensor:
        if isinstance(given, Handle):
            return given.to(device)
        with local():
            values = torch.as_tensor(given)
        return upload(place_of(log_probs), values, device.type)

    return aten.ctc_loss.Tensor(log_probs, targets, *map(beside, lengths), *rest[2:], **kwargs)


def _through_copy(functional: OpOverload) -> Function:
    """For an `out=` form that compares storages, or that forgets to write a subclass."""

    def stand_in(usual: Function, *args: object, out: torch.Tensor, **kwargs: object) -> object:
        tensors = [arg for arg in (*args, out) if isinstance(arg, torch.Tensor)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return usual(*args, out=out, **kwargs)  # which says that out= has no gradient
        result = functional(*args, **kwargs)
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to {out.dtype}")
        if isinstance(out, Handle) and out.shape != result.shape:
            out.resize_(result.shape)
        return out.copy_(result)

    return stand_in


def _share_memory(usual: Function, tensor: torch.Tensor, source: torch.Tensor) -> object:
    """Torch asks this before `tensor.data = source`."""
    if not isinstance(tensor, Handle):
        raise LocalTensor(
            "a local tensor cannot take a remote one as its `.data`; move a module with "
            "distribute(module, mesh), or bring the value here with fetch_shard()"
        )
    if not isinstance(source, Handle):
        return False
    return usual(tensor, source)


def _refusing(op: OpOverload) -> Function:
    def stand_in(*args: object, **kwargs: object) -> object:
        raise UsageError(
            f"{op} works on a tensor's memory directly, and a remote tensor has none here; "
            "call it inside a remote function"
        )

    return stand_in


_READS = {
    aten.tensor_split.tensor_indices_or_sections: "tensor_indices_or_sections",
    aten._pack_padded_sequence_backward.default: "batch_sizes",
    **{op.data: "batch_sizes" for op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)},
}
_REFUSED = (
    *("_sobol_engine_draw", "_sobol_engine_ff_", "_sobol_engine_scramble_"),
    *("_sobol_engine_initialize_state_", "_saturate_weight_to_fp16", "choose_qparams_optimized"),
    *("fbgemm_linear_quantize_weight", "fbgemm_pack_gemm_matrix_fp16"),
    *("fbgemm_pack_quantized_matrix", "fbgemm_linear_fp16_weight", "fbgemm_linear_int8_weight"),
    *("fbgemm_linear_fp16_weight_fp32_activation", "fbgemm_linear_int8_weight_fp32_activation"),
)


@Patch.HOST_READS.once
def install() -> None:
    for op, name in _READS.items():
        _replace(op, _reading(op, name))
    for name in _REFUSED:
        if hasattr(aten, name):
            _replace(getattr(aten, name).default, _refusing(getattr(aten, name).default))
    _replace(aten._pack_padded_sequence.default, _pack)
    _replace(aten._pad_packed_sequence.default, _pad)
    _replace(aten.ctc_loss.IntList, _ctc_loss)
    _replace(aten.ctc_loss.Tensor, _ctc_loss)
    # Recurrent layers ask this, and would then look for their weights in one block of memory.
    _replace(aten.cudnn_is_acceptable.default, lambda usual, tensor: False)
    _replace(aten._has_compatible_shallow_copy_type.default, _share_memory)
    _replace(aten.matmul.out, _through_copy(aten.matmul.default))
    rank = aten.linalg_matrix_rank
    for out, functional in {
        rank.out: rank.default,
        rank.out_tol_tensor: rank.tol_tensor,
        rank.atol_rtol_tensor_out: rank.atol_rtol_tensor,
        rank.atol_rtol_float_out: rank.atol_rtol_float,
    }.items():
        _replace(out, _through_copy(functional))
