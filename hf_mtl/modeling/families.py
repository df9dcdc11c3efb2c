"""The backbones that can read packed rows, and what each needs for that."""

from dataclasses import dataclass

from transformers import PreTrainedModel


@dataclass(frozen=True)
class Family:
    # The module of the last layer from which on tokens no longer interact, and through which all of them pass.
    tail: str | None = None


_FAMILIES = {
    "BertModel": Family(tail="encoder.layer.{last}.attention.output"),
    "RobertaModel": Family(tail="encoder.layer.{last}.attention.output"),
    "DistilBertModel": Family(tail="transformer.layer.{last}.sa_layer_norm"),
    "ModernBertModel": Family(),
}


def family(backbone: PreTrainedModel) -> Family | None:
    """None unless the backbone is one of transformers' own covered classes: a subclass may compute anything."""
    config = backbone.config
    unusual = getattr(config, "is_decoder", False) or getattr(config, "chunk_size_feed_forward", 0)
    if unusual or not type(backbone).__module__.startswith("transformers.models."):
        return None
    return _FAMILIES.get(type(backbone).__name__)


def first_position(backbone: PreTrainedModel) -> int:
    """The position id of a sequence's first token. RoBERTa and its kin start after the padding index."""
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1
