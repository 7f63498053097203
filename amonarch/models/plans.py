"""Tensor parallelism: the dimension of each parameter that a plan splits.

Global tensors are right however they are split, so a plan decides only memory and traffic.
"""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Iterator, Mapping

from torch import nn

from amonarch.errors import UsageError

#: A parameter, and its dimension that is split.
Cut = tuple[nn.Parameter, int]
Target = nn.Module | nn.Parameter

_COLUMNS, _ROWS = "colwise", "rowwise"
#: The styles of transformers. The rest of a name says where its ranks communicate, which we choose.
_SPLITTING = re.compile(
    r"(?:embedding_|packed_|local_)*(colwise|rowwise)(?:_gather_output|_split_input|_rep)?"
)
_WHOLE = {
    *("replicate", "replicated_with_grad_allreduce", "local_params", "mla_kv_a_proj"),
    *("moe_tp_experts", "sequence_parallel", "all_reduce"),
}
#: What peft, activation checkpointing and `torch.compile` add to the names of what they wrap.
_WRAPPERS = re.compile(
    r"(^|\.)(base_layer|original_module|modules_to_save\.[^.]+|_checkpoint_wrapped_module|_orig_mod)"
    r"(?=\.|$)"
)


def split_dims(model: nn.Module, plan: Mapping[str, str] | None) -> dict[int, int]:
    """By the id of a parameter. Where layers share one, the first of them decides."""
    dims: dict[int, int] = {}
    for parameter, dim in _shipped(model) if plan is None else _asked(model, plan):
        dims.setdefault(id(parameter), dim)
    if not dims:
        lacks = f"{type(model).__name__} ships no plan" if plan is None else "`plan` splits nothing"
        raise UsageError(
            f"`tp` needs a plan, and {lacks}. Give the layers to split, as in "
            f"plan={_example(model)}. 'colwise' splits a layer's outputs, and 'rowwise' the "
            "inputs of the layer that takes them"
        )
    return dims


class _Names:
    """A model's submodules and parameters, by their names with and without any wrappers."""

    def __init__(self, model: nn.Module) -> None:
        self.tables: list[dict[str, list[Target]]] = [{}, {}]
        found = (
            model.named_modules(remove_duplicate=False),
            model.named_parameters(remove_duplicate=False),
        )
        for table, pairs in zip(self.tables, found, strict=True):
            for name, target in pairs:
                for alias in {name, _unwrapped(name)}:
                    table.setdefault(alias, []).append(target)

    def matching(self, pattern: str) -> list[tuple[str, Target]]:
        """Submodules, or else parameters."""
        matches = re.compile(fnmatch.translate(pattern)).match
        for table in self.tables:
            if found := [(name, each) for name in filter(matches, table) for each in table[name]]:
                return found
        return []


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).removeprefix(".")


def _shipped(model: nn.Module) -> Iterator[Cut]:
    """A shipped plan also serves other configurations, so a pattern need not match."""
    for module in model.modules():
        # A wrapper may pass on the attribute of a model whose names are not its own.
        if not hasattr(type(module), "tp_plan"):
            continue
        names = _Names(module)
        for pattern, style in (module.tp_plan or {}).items():  # type: ignore[union-attr,operator]
            if splitting := _SPLITTING.fullmatch(str(style)):
                for _, target in names.matching(pattern):
                    yield from _cuts(target, splitting[1])
        for pattern, style in (getattr(module, "ep_plan", None) or {}).items():
            if style == "grouped_gemm":
                yield from _experts(names, pattern)


def _experts(names: _Names, pattern: str) -> Iterator[Cut]:
    """Each expert is split as a dense layer is, so no token travels and the load is even."""
    path, _, name = pattern.rpartition(".")
    is_down = name.startswith("down")
    for _, experts in names.matching(path):
        parameter = getattr(experts, name, None)
        if not isinstance(parameter, nn.Parameter):
            continue
        if parameter.dim() == 3:
            yield parameter, 1 if is_down == getattr(experts, "is_transposed", False) else 2
        elif parameter.dim() == 2 and name.endswith("bias") and not is_down:
            yield parameter, 1


def _asked(model: nn.Module, plan: Mapping[str, str]) -> Iterator[Cut]:
    if not isinstance(plan, Mapping) or not all(isinstance(key, str) for key in plan):
        raise TypeError(
            f"`plan` maps patterns of names to styles, as in {_example(model)}, not {plan!r:.80}"
        )
    names = _Names(model)
    taken: dict[str, tuple[str, str | None]] = {}
    for pattern, style in plan.items():
        splitting = _SPLITTING.fullmatch(style) if isinstance(style, str) else None
        if splitting is None and not (isinstance(style, str) and style in _WHOLE):
            raise UsageError(
                f"`plan` gives {pattern!r} the style {style!r:.80}; use 'colwise' or 'rowwise'"
            )
        found = names.matching(pattern) or names.matching(f"*.{pattern}")
        if not found:
            close = difflib.get_close_matches(pattern, _layers(model), 3, 0.3)
            raise UsageError(
                f"the pattern {pattern!r} of `plan` matches no submodule or parameter of "
                f"{type(model).__name__}. Patterns such as {close or [*_example(model)]} do"
            )
        way = splitting[1] if splitting else None
        for name, _ in found:
            if (earlier := taken.setdefault(name, (pattern, way)))[1] != way:
                raise UsageError(
                    f"the patterns {earlier[0]!r} and {pattern!r} of `plan` give {name} different "
                    "styles; narrow one of them"
                )
        cuts = [cut for _, target in found for cut in _cuts(target, way)] if way else []
        if way and not cuts:
            name, target = found[0]
            inside = _layers(target) if isinstance(target, nn.Module) else []
            raise UsageError(
                f"the pattern {pattern!r} of `plan` matches {name}, a {type(target).__name__}, "
                f"which has no weight to split {way}. Name a layer such as a Linear or an Embedding"
                + (f", as '{pattern}.{inside[0]}' does" if inside else "")
            )
        yield from cuts


def _cuts(target: Target, way: str) -> Iterator[Cut]:
    if isinstance(target, nn.Parameter):  # taken for a Linear's weight, a stack of them, or a bias
        if not nn.parameter.is_lazy(target) and target.dim() > (way == _ROWS):
            yield target, max(target.dim() - 1 - (way == _COLUMNS), 0)
        return
    own, children = dict(target.named_parameters(recurse=False)), dict(target.named_children())
    if _is_layer(target):
        yield own["weight"], int(_has_outputs_first(target) == (way == _ROWS))
        if way == _COLUMNS and "bias" in own and own["bias"].dim() == 1:
            yield own["bias"], 0
    # Of a LoRA adapter, the factor that has the split dimension.
    if (adapters := children.get("lora_B" if way == _COLUMNS else "lora_A")) is not None:
        for adapter in adapters.children():
            yield from _cuts(adapter, way)


def _is_layer(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and (nn.parameter.is_lazy(weight) or weight.dim() > 1)


def _has_outputs_first(layer: nn.Module) -> bool:
    """`nf` marks transformers' Conv1D, which is a Linear with its weight transposed."""
    is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    return not (is_table or hasattr(layer, "nf") or getattr(layer, "transposed", False))


def _layers(model: nn.Module) -> list[str]:
    """Patterns for the layers that can be split, with one for all of a stack's blocks."""
    names = (_unwrapped(name) for name, module in model.named_modules() if _is_layer(module))
    return [*dict.fromkeys(re.sub(r"(?<![^.])\d+(?=\.)", "*", name) for name in names if name)]


def _example(model: nn.Module) -> dict[str, str]:
    """A block ends with the two layers of its MLP, as a rule."""
    layers = _layers(model)
    layers = [name for name in layers if "*" in name] or layers
    pair = layers[-2:] if len(layers) > 1 else ["blocks.*.up", "blocks.*.down"]
    return dict(zip(pair, (_COLUMNS, _ROWS), strict=True))
