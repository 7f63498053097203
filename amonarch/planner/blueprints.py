"""A transformers model, known by its configuration alone."""

from __future__ import annotations

import copy
import difflib
import json
import os
from typing import TYPE_CHECKING, Any

import torch

from amonarch.errors import UsageError
from amonarch.models.plans import split_dims
from amonarch.planner.jobs import Unplannable

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

#: The `Auto` classes of the models that map tokens to logits, with their tables.
_HEADS = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
}
#: In a configuration, these can name a repository whose code transformers would fetch and import.
_KERNELS = ("attn_implementation", "experts_implementation")
_RECOMPUTING = ("activation_checkpointing_enable", "gradient_checkpointing_enable")


class Blueprint:
    """`name` is a folder, a configuration file or a name on the hub. None of its code is run."""

    def __init__(self, name: str) -> None:
        self.name = os.path.expanduser(name)
        self.config, fields = _read(self.name)
        #: For `from_config`, to put transformers' own kernels in place of any others.
        self.kernels = {
            key: fields[key] if fields.get(key) in ("eager", "sdpa") else None
            for key in _KERNELS
            if key in json.dumps(fields, default=str)  # a part of the model may have its own
        }
        self.auto_class = _auto_class(self.config, name)
        self._unused: PreTrainedModel | None = None
        try:
            model = self._unused = self.build()
        except Exception as error:
            raise Unplannable(
                f"transformers cannot build the model of {name}: {first_line(error)}\n"
                "Mend its config.json"
            ) from None
        self.class_name = type(model).__name__
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        #: The method that turns recomputation on, if the model has it.
        self.recomputing = next(name for name in _RECOMPUTING if hasattr(model, name))
        if not model.supports_gradient_checkpointing:
            self.recomputing = ""
        self.inputs = ["input_ids", "decoder_input_ids"][: 1 + ("Seq2Seq" in self.auto_class)]
        try:
            self.ships_plan = bool(split_dims(model, None))
        except UsageError:
            self.ships_plan = False
        text = self.config.get_text_config()
        self.heads: int | None = getattr(text, "num_attention_heads", None)
        self.vocabulary: int = text.vocab_size
        self.longest = _learned_positions(model, getattr(text, "max_position_embeddings", None))

    def build(self) -> PreTrainedModel:
        """A new model on `meta`."""
        import transformers

        if (model := self._unused) is None:
            with torch.device("meta"):
                model = getattr(transformers, self.auto_class).from_config(
                    copy.deepcopy(self.config),
                    dtype=torch.float32,
                    trust_remote_code=False,
                    **self.kernels,
                )
        self._unused = None
        return model


def first_line(error: BaseException) -> str:
    return " ".join(line.strip() for line in str(error).strip().splitlines()[:2]) or repr(error)


def _read(name: str) -> tuple[PreTrainedConfig, dict[str, Any]]:
    try:
        import transformers
    except ImportError:
        raise Unplannable("planning needs transformers; install amonarch[hf]") from None
    remedy = "Give a model's name on the Hugging Face hub, or a folder that has its config.json"
    if name.startswith((os.sep, os.curdir)) and not os.path.exists(name):
        raise Unplannable(f"there is no folder {name}. {remedy}")
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise Unplannable(f"the folder {name} has no config.json. {remedy}")
    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if (kind := fields.get("model_type")) in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise Unplannable(
            f"cannot read the configuration of the model {name}: {first_line(error)}\n{remedy}"
        ) from None
    if kind not in transformers.CONFIG_MAPPING:
        raise Unplannable(_unknown(name, fields, [*transformers.CONFIG_MAPPING.keys()]))
    if getattr(config, "quantization_config", None):
        raise Unplannable(f"{name} is quantized, which a mesh cannot train; plan its plain version")
    return config, fields


def _unknown(name: str, fields: dict[str, Any], known: list[str]) -> str:
    kind = fields.get("model_type")
    if "auto_map" in fields:
        return (
            f"{name} needs code from its own repository, which this command never runs. Plan a "
            "similar model that transformers has, or build yours on an amonarch.Simulator's mesh"
        )
    close = difflib.get_close_matches(str(kind), known, 1)
    return (
        f"transformers knows no model_type {kind!r}, which {name} has. Set it to one such as "
        f"{(close or ['llama'])[0]!r}, or upgrade transformers"
    )


def _auto_class(config: PreTrainedConfig, name: str) -> str:
    """That of the class which the configuration names. BERT, for one, has several."""
    import transformers

    tables = {auto: getattr(transformers, table) for auto, table in _HEADS.items()}
    found = {auto: table[type(config)] for auto, table in tables.items() if type(config) in table}
    if not found:
        raise Unplannable(
            f"{name} is a {config.model_type} model, and only language models can be planned. "
            "For any other, run your training step on an amonarch.Simulator's mesh"
        )
    named = [auto for auto, cls in found.items() if cls.__name__ in (config.architectures or ())]
    if not named and config.is_encoder_decoder:
        named = [auto for auto in found if "Seq2Seq" in auto]
    if not named and not getattr(config, "is_decoder", False):
        named = [auto for auto in found if "Masked" in auto]
    return (named or [*found])[0]


def _learned_positions(model: PreTrainedModel, positions: int | None) -> int | None:
    """A longer sequence would index past the table, which no simulation can notice."""
    tokens = model.get_input_embeddings()
    tables = [m for m in model.modules() if isinstance(m, torch.nn.Embedding) and m is not tokens]
    # Some models keep two more rows, for padding.
    is_learned = positions and any(0 <= t.num_embeddings - positions <= 2 for t in tables)
    return positions if is_learned else None
