"""A library's own `save_pretrained` refuses a remote model before it has written any file."""

from __future__ import annotations

import itertools
import sys

import torch
from torch import nn

from amonarch.errors import UsageError
from amonarch.handles.handle import Handle
from amonarch.shipping import trees
from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.patches import Patch

#: These write a configuration or a model card first, and only then look at the weights.
_SAVERS = {"transformers.modeling_utils": "PreTrainedModel", "peft.peft_model": "PeftModel"}


def guard_savers() -> None:
    for module, name in _SAVERS.items():
        if (kind := getattr(sys.modules.get(module), name, None)) is not None:
            _guard(kind)


def cannot_save() -> UsageError:
    return UsageError(
        "a remote tensor holds no data here, so safetensors cannot write it. Have the workers "
        "write the model with `await amonarch.save_pretrained(model, directory)`"
    )


@Patch.SAVERS.once
def _guard(kind: type) -> None:
    Patch.SAVERS.wrap(kind, "save_pretrained", _save)


def _save(save: Function, model: nn.Module, /, *args: object, **kwargs: object) -> object:
    given = trees.find((args, kwargs), torch.Tensor)  # a state dict, to save in the model's place
    tensors = given or itertools.chain(model.parameters(), model.buffers())
    if any(isinstance(tensor, Handle) for tensor in tensors):
        raise cannot_save()
    return save(model, *args, **kwargs)
