"""LoRA adapters inside the backbone. peft is imported only when they are used."""

import copy
import dataclasses
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
lazy import peft

from ..errors import UserError, unknown

# In a folder of its own: at the top, transformers would take the run for an adapter without a base model.
FOLDER = "adapter"
_WEIGHTS = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."  # without it, `PeftModel.from_pretrained` would load none of the weights


def _require_peft() -> None:
    if find_spec("peft") is None:
        raise UserError("LoRA needs peft. Install it with `pip install peft`.")


def lora_config(given: Any) -> Any:
    """A `LoraConfig`, from one or from a mapping of its options."""
    _require_peft()
    config_class = peft.LoraConfig
    if isinstance(given, Mapping):
        known = [field.name for field in dataclasses.fields(config_class)]
        for key in given:
            if key not in known:
                raise unknown("option of peft_config:", key, known)
        try:
            return config_class(**given)
        except (ValueError, TypeError) as error:
            raise UserError(f"peft_config cannot be used: {error}") from error
    if type(given) is not config_class:
        raise UserError(
            f"peft_config is a {type(given).__name__}. Give a peft.LoraConfig, or a mapping of its options."
        )
    return copy.deepcopy(given)


def has_adapter(backbone: PreTrainedModel) -> bool:
    return hasattr(backbone, "peft_config")


def add_adapter(backbone: PreTrainedModel, given: Any) -> None:
    """Freeze the backbone, and give it a trainable adapter."""
    config = lora_config(given)
    if has_adapter(backbone):
        raise UserError("The model has a LoRA adapter already, which training continues. Leave peft_config out.")
    if config.modules_to_save or config.trainable_token_indices:
        raise UserError("Heads are always trained and saved. Leave modules_to_save and trainable_token_indices out.")
    try:
        peft.inject_adapter_in_model(config, backbone)
    except (ValueError, TypeError) as error:
        raise UserError(f"peft_config does not fit this model: {error}") from error


def base_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A backbone's weights under their stock names, without the adapter's."""
    return {name.replace(".base_layer.", "."): tensor for name, tensor in state.items() if ".lora_" not in name}


def merged_state(backbone: PreTrainedModel) -> dict[str, Tensor]:
    """The weights of a stock backbone that computes what this one does."""
    if has_adapter(backbone):
        backbone = copy.deepcopy(backbone)
        for module in backbone.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.merge()
    return base_state(backbone.state_dict())


def _as_saved(model: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return peft.get_peft_model_state_dict(model, state, save_embedding_layers=False)


def read_weights(folder: Path, model: PreTrainedModel) -> dict[str, Tensor]:
    """A saved adapter's tensors, under their names in the model. peft's own loading cannot fill FSDP's shards."""
    names, saved = list(model.state_dict()), load_file(folder / _WEIGHTS)
    numbers = _as_saved(model, {name: torch.tensor(number) for number, name in enumerate(names)})
    return {names[int(number)]: saved[name] for name, number in numbers.items()}


def write_adapter(folder: Path, backbone: PreTrainedModel, state: Mapping[str, Tensor]) -> None:
    backbone.peft_config["default"].save_pretrained(folder / FOLDER)
    weights = {_PEFT_PREFIX + name: own for name, own in _as_saved(backbone, state).items()}
    save_file(weights, folder / FOLDER / _WEIGHTS)


def read_adapter(folder: Path, backbone: PreTrainedModel) -> None:
    _require_peft()
    config = peft.LoraConfig.from_pretrained(str(folder / FOLDER))
    config.init_lora_weights = True  # some initialisations would change the saved base weights a second time
    add_adapter(backbone, config)
    saved = {name.removeprefix(_PEFT_PREFIX): own for name, own in load_file(folder / FOLDER / _WEIGHTS).items()}
    peft.set_peft_model_state_dict(backbone, saved)
