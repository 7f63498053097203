"""Has transformers build a model from deferred tensors, so its own rules convert the weights.

transformers gets the options that do not place weights. `ignore_mismatched_sizes=True` initialises
only misshapen weights, as for a head with other labels. Those are made on the controller, as are
the missing ones under `strict=False`.
"""

from __future__ import annotations

import copy
import os
import sys
import traceback
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn

from amonarch.dispatch.activation import no_mesh
from amonarch.errors import CheckpointError, UsageError
from amonarch.models import weights
from amonarch.models.deferred import Deferred
from amonarch.models.recipes import Recipe
from amonarch.models.slots import blank_like, slots_of, tensors_in_state
from amonarch.shipping import trees

#: The options of transformers that say where files come from.
_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
#: Those that would have it place the weights, take them from elsewhere, or return more.
_REFUSED = (
    "device_map",
    "device_mesh",
    "gguf_file",
    "output_loading_info",
    "state_dict",
    "tp_plan",
)
_STRICT = (
    "Check the class and its configuration. To drop what is extra and initialise the rest afresh, "
    "as for a new head, call amonarch.from_pretrained(..., strict=False)"
)


def is_pretrained(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def blank_model(
    cls: Any, name: str, strict: bool, computing: torch.dtype | None, options: dict[str, Any]
) -> tuple[nn.Module, dict[int, Recipe]]:
    """What `cls.from_pretrained` gives, with weights on `meta`; and by their ids, their recipes."""
    try:
        import transformers
    except ImportError:
        raise ImportError("from_pretrained() needs transformers; install amonarch[hf]") from None
    if refused := [key for key in _REFUSED if options.pop(key, None)]:
        raise TypeError(
            f"from_pretrained() does not take `{refused[0]}`; leave it out. The workers read the "
            "model's safetensors files, and `fsdp`, `tp` and `plan` say how they split the weights"
        )
    if name.startswith((os.sep, os.curdir)) and not os.path.isdir(name):
        raise FileNotFoundError(f"there is no folder {name}; give a model's folder or its hub name")
    variant = options.pop("variant", None)
    hub = {key: options.pop(key) for key in _HUB if key in options}
    config, dtype = options.pop("config", name), options.pop("torch_dtype", None)
    trust = {key: options.pop(key) for key in ["trust_remote_code"] if key in options}
    if isinstance(config, str | os.PathLike):
        kind = getattr(cls, "config_class", None) or transformers.AutoConfig
        config, unused = kind.from_pretrained(
            config, return_unused_kwargs=True, **hub | trust | options
        )
        options = {key: value for key, value in options.items() if key in unused}
    if getattr(config, "quantization_config", None) or options.get("quantization_config"):
        raise UsageError(f"{name} is quantized, which a mesh cannot hold; load its plain weights")
    found = _find_weights(name, variant, hub)
    if dtype is None and isinstance(computing, torch.dtype):
        # Parameters are never narrower than what is computed with them.
        stored = (recipe.dtype for recipe in found.values() if recipe.dtype.is_floating_point)
        if computing.itemsize > (config.dtype or next(stored, computing)).itemsize:
            dtype = computing
    if not issubclass(cls, transformers.PreTrainedModel):  # an `Auto` class, which picks another
        with no_mesh.activate(), torch.device("meta"):
            cls = type(sample := cls.from_config(copy.deepcopy(config), **trust))
        if type(sample.config) is not type(config):
            config = config.get_text_config()
    model = _converted(cls, config, found, name, strict, options | {"dtype": dtype or "auto"})
    model.name_or_path = model.config.name_or_path = name
    generates = model.can_generate() and "generation_config" not in options
    if generates and _find(name, "generation_config.json", hub):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    blanks, recipes = dict[int, torch.Tensor](), {}
    for _, table, key, tensor in slots_of(model):
        if isinstance(tensor, Deferred):
            table[key] = blank = blanks.setdefault(id(tensor), blank_like(tensor))
            recipes[id(blank)] = tensor.recipe
    return model, recipes


def _find(name: str, file: str, hub: Mapping[str, Any]) -> str | None:
    """Downloads it, if need be."""
    from transformers.utils import cached_file

    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    return path and os.path.abspath(path)


def _find_weights(name: str, variant: str | None, hub: Mapping[str, Any]) -> dict[str, Recipe]:
    file, index = (
        f".{variant}.".join(plain.rsplit(".", 1)) if variant else plain
        for plain in (weights.FILE, weights.INDEX)
    )
    if path := _find(name, file, hub):
        return weights.read_weights(path)
    if path := _find(name, index, hub):
        folder = os.path.dirname(path)
        return weights.read_index(path, lambda f: _find(name, f, hub) or os.path.join(folder, f))
    raise FileNotFoundError(
        f"{name} has no {file} and no {index}, which workers could read in parts. "
        "Load it once with transformers, and write it with the model's save_pretrained()"
    )


def converted_weights(model: Any, found: Mapping[str, Recipe], where: object) -> dict[str, Recipe]:
    """Under the names, and in the shapes, that this model's class gives them."""
    with no_mesh.activate():
        options = {"dtype": model.dtype}
        twin = _converted(type(model), model.config, found, where, True, options)
    state = tensors_in_state(twin)
    return {key: value.recipe for key, value in state.items() if isinstance(value, Deferred)}


def original_weights(model: Any, weights: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """The inverse of `converted_weights`: as a checkpoint of this model has them."""
    from transformers.core_model_loading import revert_weight_conversion

    state = revert_weight_conversion(model, {key: Deferred(r) for key, r in weights.items()})
    return {key: cast(Deferred, value).recipe for key, value in state.items()}


def save_with(model: Any, directory: str, state: dict[str, torch.Tensor]) -> None:
    """The model's own `save_pretrained`, of another state dict, with no conversion."""
    if is_pretrained(model):
        model.save_pretrained(directory, state_dict=state, save_original_format=False)
    elif hasattr(model, "peft_config"):
        model.save_pretrained(directory, state_dict=state)
    else:  # it may take no state dict, so a copy of the model gets these tensors
        stand_ins = {id(t): state[key] for key, t in tensors_in_state(model).items()}
        trees.replace(model, torch.Tensor, lambda t: stand_ins.get(id(t), t)).save_pretrained(
            directory
        )


def _unconverted(error: RuntimeError, where: object) -> Exception:
    """The names of weights that transformers could not convert are only in a report of its own."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if names := getattr(frame.f_locals.get("loading_info"), "conversion_errors", None):
            return CheckpointError(
                f"the weights in {where} that make up {weights.listed([*names])} are missing or "
                "misshapen. Check that they belong to this model and its configuration"
            )
    return error


def _converted(
    cls: Any,
    config: object,
    found: Mapping[str, Recipe],
    where: object,
    strict: bool,
    options: Mapping[str, object],
) -> Any:
    """A new model, whose tensors are deferred if they are in `found`, and else are on the CPU."""
    resizes = options.get("ignore_mismatched_sizes")
    options = {**options, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with no_mesh.activate():
        state = {key: Deferred(recipe) for key, recipe in found.items()}
        try:
            model, report = cls.from_pretrained(None, config=config, state_dict=state, **options)
        except RuntimeError as error:
            raise _unconverted(error, where) from None
    if strict:
        missing, extra = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
        misshapen = [] if resizes else sorted(report["mismatched_keys"])
        weights.refuse_misfit(f"the weights in {where}", missing, extra, misshapen, _STRICT)
    return model
