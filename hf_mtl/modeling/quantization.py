"""Backbones whose linear layers bitsandbytes holds in 4 bits. It is imported only when they are used."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
lazy import bitsandbytes
lazy import peft

from ..errors import UserError, unknown


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise UserError("A quantised model needs bitsandbytes. Install it with `pip install bitsandbytes`.")


def with_config_object(init_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe gives `quantization_config` as a mapping of `BitsAndBytesConfig`'s options."""
    if not isinstance(given := init_kwargs.get("quantization_config"), Mapping):
        return dict(init_kwargs)
    require_bitsandbytes()
    known = [name for name in inspect.signature(BitsAndBytesConfig).parameters if name != "kwargs"]
    for key in given:
        if key not in known:
            raise unknown("option of quantization_config:", key, known)
    try:
        config = BitsAndBytesConfig(**given)
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"quantization_config cannot be used: {error}") from error
    if not config.load_in_4bit:
        raise UserError("quantization_config needs load_in_4bit: true. Set it, or leave the setting out.")
    return {**init_kwargs, "quantization_config": config}


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear) and type(module).__name__ == "Linear4bit"
    }


def is_full_precision(backbone: PreTrainedModel) -> bool:
    dtypes = {backbone.dtype, *(layer.compute_dtype or backbone.dtype for layer in quantized_layers(backbone).values())}
    return dtypes <= {torch.float32, torch.float64}


def make_trainable(model: nn.Module) -> None:
    for layer in quantized_layers(model).values():
        # On some processors the first pass in evaluation mode would repack the weight for a kernel without a backward.
        layer.support_avx512bf16_for_cpu = False
        layer.forward = MethodType(_with_forward_mode, layer)


def _with_forward_mode(layer: Any, inputs: Tensor) -> Tensor:
    """Masking differentiates in forward mode, which bitsandbytes lacks."""
    inputs, tangent = forward_ad.unpack_dual(inputs)
    output = type(layer).forward(layer, inputs)
    if tangent is None:
        return output
    slope = functional.linear(tangent.detach(), _weight(layer).to(tangent.dtype))
    return forward_ad.make_dual(output, slope.to(output.dtype))


def settle(backbone: PreTrainedModel) -> None:
    """Refuse other quantisations, and note which layers are quantised, so that a saved backbone reloads alike."""
    if (config := getattr(backbone.config, "quantization_config", None)) is None:
        return
    if not (layers := quantized_layers(backbone)):
        raise UserError(
            "Of quantised models, only those in bitsandbytes' 4 bits can be trained on tasks. Load the original "
            "model with load_in_4bit instead."
        )
    make_trainable(backbone)
    backbone.is_loaded_in_4bit = True  # for peft; transformers notes it only on the outermost model
    if not hasattr(backbone, "peft_config"):
        linear = (name for name, module in backbone.named_modules() if isinstance(module, nn.Linear | Conv1D))
        config.llm_int8_skip_modules = [*(name for name in linear if name not in layers), "lm_head"]


def require_frozen(backbone: PreTrainedModel) -> None:
    if quantized_layers(backbone) and any(parameter.requires_grad for parameter in backbone.parameters()):
        raise UserError("Weights in 4 bits cannot be trained. Add a LoRA adapter with peft_config.")


@contextmanager
def saving_given_state(backbone: PreTrainedModel) -> Iterator[None]:
    """With a quantizer, `save_pretrained` ignores its `state_dict` and writes the adapter's layers too."""
    quantizer = vars(backbone).pop("hf_quantizer", None)
    try:
        yield
    finally:
        if quantizer is not None:
            backbone.hf_quantizer = quantizer


def _weight(layer: Any) -> Tensor:
    return bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def dequantize(model: nn.Module, dtype: torch.dtype) -> None:
    """Put plain layers that compute the same in place of the quantised ones, also beneath an adapter."""
    for name, layer in quantized_layers(model).items():
        is_transposed = getattr(layer, "source_cls", None) is Conv1D
        with torch.device("meta"):
            sizes = layer.in_features, layer.out_features
            plain = Conv1D(*sizes[::-1]) if is_transposed else nn.Linear(*sizes, bias=False)
        weight = _weight(layer).to(dtype)
        plain.weight = nn.Parameter(weight.T.contiguous() if is_transposed else weight, requires_grad=False)
        plain.bias = None if layer.bias is None else nn.Parameter(layer.bias.to(dtype), requires_grad=False)
        model.set_submodule(name, plain)
        if name.endswith(".base_layer"):  # peft's own layer would round the merged weight to 4 bits again
            adapted: Any = model.get_submodule(name.removesuffix(".base_layer"))
            adapted.__class__, adapted.fan_in_fan_out = peft.tuners.lora.Linear, is_transposed
