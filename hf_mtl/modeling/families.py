"""The backbones that can read packed rows, and what each needs for that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from . import relative


@dataclass(frozen=True)
class PostNormLayers:
    """Where an encoder keeps what an export of mean pooling sets. Paths are within a layer, but `stack` and `head`."""

    stack: str = "encoder.layer"
    value_path: tuple[str, str] = ("attention.self.value", "attention.output.dense")
    last_norm: str = "output.LayerNorm"
    head: tuple[str, str] = ("classifier.dense", "classifier.out_proj")  # the stock classifier's two linear layers
    head_is_tanh: bool = True  # or else ReLU or GELU lies between them


@dataclass(frozen=True)
class Family:
    # The module of the last layer from which on tokens no longer interact, and through which all of them pass.
    tail: str | None = None
    last_attention: str | None = None  # whose other queries may then be left out, as it takes no positions
    reads_last_token: bool = False  # where the stock head of a whole row looks
    # Replacements for the methods that would relate every token of the packed batch to every other.
    forwards: Callable[[Any], dict[nn.Module, Callable[..., Any]]] | None = None
    splits_by_row: bool = True  # otherwise weight gradients can be told apart by part only
    layers: PostNormLayers | None = None


_BERT = Family("encoder.layer.{last}.attention.output", "encoder.layer.{last}.attention.self")
_DECODER = Family(reads_last_token=True)
_FAMILIES = {
    "BertModel": replace(_BERT, layers=PostNormLayers(head=("bert.pooler.dense", "classifier"))),
    **dict.fromkeys(("RobertaModel", "XLMRobertaModel", "CamembertModel"), replace(_BERT, layers=PostNormLayers())),
    "ElectraModel": replace(_BERT, layers=PostNormLayers(head_is_tanh=False)),
    **dict.fromkeys(("GPT2Model", "LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model"), _DECODER),
    "DistilBertModel": Family(
        "transformer.layer.{last}.sa_layer_norm",
        "transformer.layer.{last}.attention",
        layers=PostNormLayers(
            "transformer.layer",
            ("attention.v_lin", "attention.out_lin"),
            "output_layer_norm",
            ("pre_classifier", "classifier"),
            head_is_tanh=False,
        ),
    ),
    "ModernBertModel": Family(),
    "MPNetModel": Family(tail="encoder.layer.{last}.attention.LayerNorm", forwards=relative.mpnet),
    "DebertaV2Model": Family(tail=_BERT.tail, forwards=relative.deberta, splits_by_row=False),
    "T5Model": Family(reads_last_token=True, forwards=relative.t5),
}
_UNCOVERED_SETTINGS = ("is_decoder", "add_cross_attention", "chunk_size_feed_forward", "conv_kernel_size")


def family(backbone: PreTrainedModel) -> Family | None:
    """None unless the backbone is one of transformers' own covered classes: a subclass may compute anything."""
    unusual = any(getattr(backbone.config, setting, None) for setting in _UNCOVERED_SETTINGS)
    if unusual or not type(backbone).__module__.startswith("transformers.models."):
        return None
    return _FAMILIES.get(type(backbone).__name__)


def first_position(backbone: PreTrainedModel) -> int:
    """The position id of a sequence's first token. RoBERTa and its kin start after the padding index."""
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1
