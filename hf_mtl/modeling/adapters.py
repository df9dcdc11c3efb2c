"""LoRA adapters inside the backbone. peft is imported only when they are used."""

import copy
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase
lazy import peft

from ..errors import UserError, unknown
from . import quantization

logger = logging.getLogger("hf_mtl")

# In a folder of its own: at the top, transformers would take the run for an adapter without a base model.
FOLDER = "adapter"
_WEIGHTS = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."  # without it, `PeftModel.from_pretrained` would load none of the weights
_ADAPTER_WEIGHT = re.compile(r"\.(lora|trainable_tokens)_")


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
    config.inference_mode = False  # a saved config has it on, and nothing would train
    try:
        peft.inject_adapter_in_model(config, backbone)
    except (ValueError, TypeError, IndexError) as error:
        raise UserError(f"peft_config does not fit this model: {error}") from error
    for name, module in list(backbone.named_modules(remove_duplicate=False)):
        # peft would train a copy, which the layers tied to it do not see. A run saves the whole backbone anyway.
        if isinstance(module, peft.utils.ModulesToSaveWrapper):
            backbone.set_submodule(name, module.original_module)


def _to_save(backbone: PreTrainedModel, model: nn.Module) -> dict[str, nn.Module]:
    """The modules of `model` that the backbone's `modules_to_save` names."""
    ends = tuple(f".{name}" for name in backbone.peft_config["default"].modules_to_save or ())
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if f".{name}".endswith(ends)}


def _token_adapter(backbone: PreTrainedModel) -> Any:
    return getattr(backbone.get_input_embeddings(), "token_adapter", None)


class _TiedTokens:
    """A hook that lets an output layer that is tied to the embeddings follow their trainable rows."""

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter

    def __call__(self, layer: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        tokens = torch.tensor(self._adapter.token_indices["default"], device=logits.device)
        rows = self._adapter.trainable_tokens_delta["default"].to(layer.weight.dtype)
        trained = functional.linear(inputs[0], rows, None if layer.bias is None else layer.bias[tokens])
        return logits.index_copy(-1, tokens, trained.to(logits.dtype))


def fit_heads(backbone: PreTrainedModel, language_models: Sequence[PreTrainedModel]) -> None:
    """Freeze these heads, which are as pretrained as the backbone, and thaw what `modules_to_save` names."""
    shared, tokens = set(backbone.parameters()), _token_adapter(backbone)
    for stock in language_models:
        for parameter in set(stock.parameters()) - shared:
            parameter.requires_grad_(False)
        if tokens is not None and stock.get_output_embeddings().weight is tokens.weight:
            stock.get_output_embeddings().register_forward_hook(_TiedTokens(tokens))
    for model in (backbone, *language_models):
        for module in _to_save(backbone, model).values():
            module.requires_grad_(True)


def require_modules_to_save(backbone: PreTrainedModel, heads: nn.Module) -> None:
    names = [f".{name}" for model in (backbone, heads) for name in _to_save(backbone, model)]
    for given in backbone.peft_config["default"].modules_to_save or ():
        # peft's own lists name the heads of every architecture, and heads are trained anyway.
        if given not in ("classifier", "score") and not any(name.endswith(f".{given}") for name in names):
            leaves = (name.rpartition(".")[2] for model in (backbone, heads) for name, _ in model.named_modules())
            raise unknown("module in modules_to_save:", given, dict.fromkeys(leaves))


def warn_of_frozen_tokens(
    backbone: PreTrainedModel, language_models: Sequence[PreTrainedModel], tokenizer: PreTrainedTokenizerBase
) -> None:
    table, tokens = backbone.get_input_embeddings(), _token_adapter(backbone)
    frozen = added = [number for number in tokenizer.added_tokens_decoder if number >= tokenizer.vocab_size]
    if tokens is not None:
        frozen = [number for number in added if number not in tokens.token_indices["default"]]
    elif any(parameter.requires_grad for parameter in table.parameters()):
        frozen = []
    remedy = f"set trainable_token_indices: {frozen}"
    for stock in () if frozen else language_models:
        output = stock.get_output_embeddings()
        if not output.weight.requires_grad and (tokens is None or output.weight is not tokens.weight):
            name = next(name for name, module in stock.named_modules() if module is output)
            frozen, remedy = added, f"add {name!r} to modules_to_save"
    if frozen:
        logger.warning(
            "LoRA leaves the embeddings of %d added tokens frozen, such as %r. If they are new to the model, %s in "
            "peft_config.",
            *(len(frozen), tokenizer.convert_ids_to_tokens(frozen[0]), remedy),
        )


def stock_name(name: str) -> str:
    """A weight's name from before its layer was wrapped."""
    return re.sub(r"\.(token_adapter|base_layer)(?=\.)", "", name)


def base_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A backbone's weights under their stock names, without the adapter's."""
    return {stock_name(name): tensor for name, tensor in state.items() if not _ADAPTER_WEIGHT.search(name)}


def merged_state(backbone: PreTrainedModel) -> dict[str, Tensor]:
    """The weights of a stock backbone that computes what this one does."""
    if has_adapter(backbone) or quantization.quantized_layers(backbone):
        backbone = copy.deepcopy(backbone)
        quantization.dequantize(backbone, backbone.dtype)
        for module in backbone.modules() if has_adapter(backbone) else ():
            if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
                layer = module.get_base_layer()
                layer._parameters.update(copy.deepcopy(layer._parameters))  # they may be tied to another layer's
                module.merge()
    return base_state(backbone.state_dict())


def head_state(stock: PreTrainedModel, backbone: PreTrainedModel) -> dict[str, Tensor]:
    """The weights of a stock head that computes what this one does."""
    tokens = _token_adapter(backbone) if has_adapter(backbone) else None
    return {
        name: tokens.get_merged_weights(["default"]) if tokens is not None and tensor is tokens.weight else tensor
        for name, tensor in stock.state_dict(keep_vars=True).items()
    }


def _as_saved(model: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return peft.get_peft_model_state_dict(model, state, save_embedding_layers=False)


def read_weights(folder: Path, model: PreTrainedModel) -> dict[str, Tensor]:
    """A saved adapter's tensors, under their names in the model. peft's own loading cannot fill FSDP's shards."""
    names, saved = list(model.state_dict()), load_file(folder / _WEIGHTS)
    numbers = _as_saved(model, {name: torch.tensor(number) for number, name in enumerate(names)})
    return {names[int(number)]: saved[name] for name, number in numbers.items()}


def write_adapter(folder: Path, backbone: PreTrainedModel, state: Mapping[str, Tensor]) -> None:
    config, weights = copy.deepcopy(backbone.peft_config["default"]), _as_saved(backbone, state)
    if config.modules_to_save:  # peft must also load the layers that are tied to these
        trained = [name for name, p in backbone.named_parameters(remove_duplicate=False) if p.requires_grad]
        named = tuple(f"{name}." for name in _to_save(backbone, backbone))
        tied = [n for n in trained if n.endswith(".weight") and not (n.startswith(named) or _ADAPTER_WEIGHT.search(n))]
        config.modules_to_save += [name.removesuffix(".weight") for name in tied]
        weights |= {name: tensor.clone() for name, tensor in state.items() if name.startswith(named) or name in tied}
    config.save_pretrained(folder / FOLDER)
    save_file({_PEFT_PREFIX + name: tensor for name, tensor in weights.items()}, folder / FOLDER / _WEIGHTS)


def read_adapter(folder: Path, backbone: PreTrainedModel) -> None:
    _require_peft()
    config = peft.LoraConfig.from_pretrained(str(folder / FOLDER))
    config.init_lora_weights = True  # some initialisations would change the saved base weights a second time
    add_adapter(backbone, config)
    saved = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in load_file(folder / FOLDER / _WEIGHTS).items()}
    peft.set_peft_model_state_dict(backbone, saved)
