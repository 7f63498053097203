"""What is true of an op whatever its arguments: read from its schema, with the known exceptions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from amonarch.torch_compat.dispatcher import Kwargs
from amonarch.torch_compat.operators import OpOverload, is_composite, schema_of
from amonarch.torch_compat.settings import (
    ATTENTION,
    DEFAULT_DTYPE,
    DETERMINISM,
    FLUSH_DENORMAL,
    NAMES,
)

# These return views, or write, without saying so.
_SECRET_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift"}
_SECRET_WRITERS = {
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}
RUNNING_STATISTICS = ("running_mean", "running_var")

# These set every element of `self`, whatever it held.
_OVERWRITERS = {
    *("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"),
    *("normal_", "uniform_", "random_", "bernoulli_", "exponential_"),
}

_ITEMWISE = ("_foreach", "_amp_foreach", "_fused_adam", "_fused_adagrad", "_fused_sgd")

# The values of these ops' scalars decide the result's shape or dtype.
_SCALARS_MATTER = {"arange", "range"}
# These integers decide nothing but where a view starts, or where a gradient goes.
_POSITIONS = {
    "select": ("index",),
    "slice": ("start", "end"),
    "select_backward": ("index",),
    "slice_backward": ("start", "end"),
}
# A view's offset from these is not its input's plus a constant.
_ABSOLUTE_OFFSETS = {"as_strided", "view_as_real", "view_as_complex", "as_strided_scatter"}

# Outputs that only the matching backward op reads, and whose size the kernel chooses.
_OPAQUE_OUTPUTS = {
    "mkldnn_rnn_layer": (3,),
    "_cudnn_rnn": (3, 4),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "native_batch_norm": (1, 2),
    "_native_batch_norm_legit": (1, 2),
    "_native_batch_norm_legit_no_training": (1, 2),
    "_batch_norm_with_update": (3,),
    "_batch_norm_no_update": (1, 2, 3),
    "cudnn_batch_norm": (1, 2, 3),
    "log_sigmoid_forward": (1,),
    "_scaled_dot_product_flash_attention": (6, 7, 8),
    "_scaled_dot_product_efficient_attention": (2, 3),
    "_scaled_dot_product_cudnn_attention": (6, 7, 8),
    "_flash_attention_forward": (2, 3, 4),
    "_efficient_attention_forward": (2, 3),
}

# Their fake kernels follow the input's layout, which would break a `view()` that works locally.
_ALWAYS_CONTIGUOUS = {"nll_loss2d_forward"}

# Local tensors of any size may be passed for these, as CPU tensors may to a CUDA op.
_BY_VALUE = {
    **dict.fromkeys(("index", "_unsafe_index"), ("indices",)),
    **dict.fromkeys(("index_put", "index_put_", "_index_put_impl_"), ("indices",)),
    **dict.fromkeys(("index_select", "index_add", "index_add_"), ("index",)),
    **dict.fromkeys(("copy_", "_foreach_copy_"), ("src",)),
    **dict.fromkeys(("_foreach_addcmul", "_foreach_addcmul_"), ("scalars",)),
    **dict.fromkeys(("_foreach_addcdiv", "_foreach_addcdiv_"), ("scalars",)),
}

# No backend's switch has a say in these, nor in factories, pointwise ops and reductions.
_PLAIN_KERNELS = {*_OVERWRITERS, "_to_copy", "cat", "stack", "clone"}
_PLAIN_TAGS = {"pointwise", "reduction"}

# Like pointwise ops and reductions, these follow a pattern: see `patterns.py`.
_PATTERNED = {
    *("cat", "arange", "constant_pad_nd"),
    *("mm", "bmm", "addmm", "baddbmm", "mv", "cumsum", "tril", "triu", "index_select"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "native_dropout"),
    *("native_dropout_backward", "gelu_backward", "nll_loss_forward", "nll_loss_backward"),
    *("embedding", "embedding_dense_backward", "slice_backward", "select_backward"),
    *("_scaled_dot_product_flash_attention_for_cpu", "masked_fill_", "bernoulli_"),
    *("_scaled_dot_product_flash_attention_for_cpu_backward", "_to_copy", "copy_", "fill_"),
    *("zero_", "zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"),
    *("zeros_like", "ones_like", "full_like", "empty_like"),
}

_VARYING_TYPES = {
    *("Tensor", "number", "float", "complex", "List[number]"),
    *("Optional[Tensor]", "Optional[number]", "Optional[float]"),
}


class Traits:
    """`varies` names the arguments whose numbers are sent with each call, and keyed by type."""

    def __init__(self, op: OpOverload) -> None:
        schema = schema_of(op)
        name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
        self.op = op
        self.name = name
        self.label = str(op)
        self.custom = op.namespace != "aten"
        self.names = [argument.name for argument in schema.arguments]
        self.composite = is_composite(op)
        #: It reads no values of its first argument.
        self.takes_only_shape = self.name.endswith("_like") or self.name.startswith("new_")
        #: It treats the items of its lists one by one.
        self.itemwise = name.startswith(_ITEMWISE)
        self.makes_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        self.changes_metadata = torch.Tag.inplace_view in op.tags
        self.by_value = _BY_VALUE.get(name, ())
        self.positional = op in (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor)
        self.contiguous = name in _ALWAYS_CONTIGUOUS
        self.unchecked = _OPAQUE_OUTPUTS.get(name, ())
        self.absolute_offsets = (
            name in _ABSOLUTE_OFFSETS or self.changes_metadata or op is torch.ops.aten.view.dtype
        )
        self.varies = {
            argument.name
            for argument in schema.arguments
            if str(argument.type) in _VARYING_TYPES
            and name not in _SCALARS_MATTER
            and not self.custom
        } - {"dropout_p"} | set(_POSITIONS.get(name, ()))
        self.varies_at = [argument in self.varies for argument in self.names]
        # Few custom ops that draw random numbers say so.
        seeded = torch.Tag.nondeterministic_seeded in op.tags
        self.random = self.custom or (seeded and self.makes_tensors)
        self.keyed_further = self.absolute_offsets or self.custom

        aliased = {arg.name: arg.alias_info for arg in schema.arguments if arg.alias_info}
        self.writes = {name for name, info in aliased.items() if info.is_write}
        alias_sets = {name: info.before_set for name, info in aliased.items()}
        if name == "_fused_adagrad_":  # it only reads these, so they may be local
            self.writes.discard("state_steps")
        self.outs = {argument.name for argument in schema.arguments if argument.is_out}
        self.overwrites = self.outs | ({"self"} if name in _OVERWRITERS else set())
        self._writes_statistics = name in _SECRET_WRITERS
        #: For each return, the argument that it is or is a view of.
        self.aliases = [_aliased_by(result, alias_sets) for result in schema.returns]
        if name in _SECRET_VIEWS:
            self.aliases = [self.names[0]]
        self.only_views = bool(self.aliases) and all(self.aliases) and not self.writes
        self.arithmetic = not self.custom and any(tag.name in _PLAIN_TAGS for tag in op.tags)
        self.patterned = (self.arithmetic or name in _PATTERNED) and not self.outs
        #: The arguments that are a size, or a list of them.
        self.sizes = {
            argument.name
            for argument in schema.arguments
            if argument.name in ("size", "input_sizes", "normalized_shape", "num_weights")
        }
        #: Whether its second argument is the size of its result.
        self.is_sized = self.names[1:2] in (["size"], ["input_sizes"])
        #: Whether its plan for some sizes gives that for others. For views, see `view_patterns.py`.
        self.resizable = self.patterned and "size" not in self.sizes and name != "arange"
        #: The names of torch's settings that it may read. For the default dtype, see `Plan`.
        self.settings = frozenset(self._settings_read(schema))

    def _settings_read(self, schema: torch.FunctionSchema) -> Iterable[str]:
        """The fewer they are, the less often a stream has to wait for another."""
        name = self.name
        if self.custom:
            return NAMES
        if self.only_views:
            return ()
        if "empty" in name:
            return DETERMINISM
        if (
            name in _PLAIN_KERNELS
            or self.takes_only_shape
            or name.startswith("_foreach")
            or self.arithmetic
            or not any("Tensor" in str(argument.type) for argument in schema.arguments)
        ):
            return [FLUSH_DENORMAL]
        # As a rule, the controller has chosen the attention kernel by now.
        attends = "attention" in name or "transformer" in name
        return {*NAMES} - {DEFAULT_DTYPE, *(() if attends else ATTENTION)}

    def written(self, bound: Kwargs) -> set[str]:
        if self._writes_statistics and bound.get("training", True):
            return self.writes | set(RUNNING_STATISTICS)
        return self.writes

    def draws(self, bound: Kwargs) -> bool:
        """Attention without dropout must not advance the generator."""
        return self.custom or (
            self.random and ("dropout_p" not in self.names or bool(bound.get("dropout_p")))
        )


def _aliased_by(result: torch.Argument, alias_sets: Mapping[str, set[str]]) -> str | None:
    if result.alias_info is None:
        return None
    sets = result.alias_info.before_set
    matching = [name for name, its_sets in alias_sets.items() if its_sets & sets]
    return next(iter(matching or alias_sets))  # a list of views has no set of its own


_traits: dict[int, Traits] = {}
#: By the op's id, for those who cannot afford a call of `traits_of`.
known_traits = _traits.get


def traits_of(op: OpOverload) -> Traits:
    # By id, since an op's own hash is written in Python. Each entry keeps its op alive.
    return _traits.get(id(op)) or _traits.setdefault(id(op), Traits(op))
