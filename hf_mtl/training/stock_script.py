"""See a stock fine-tuning script's model and data as one task."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import IterableDataset
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    PreTrainedModel,
)
lazy from peft import get_peft_model

from ..data.collating import Collator, fetch
from ..errors import UserError
from ..gradients.shards import reshard, stock_class
from ..modeling.adapters import lora_config
from ..modeling.heads import Head, backbone_of
from ..modeling.model import MultiTaskModel
from ..tasks import KINDS, Task

_KINDS = {
    "single_label_classification": "classification",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}
_MAPPINGS = {
    "classification": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "token_classification": MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "causal_lm": MODEL_FOR_CAUSAL_LM_MAPPING,
    "seq2seq": MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
}
_PEFT_TASKS = dict(zip(_MAPPINGS, ("SEQ_CLS", "TOKEN_CLS", "CAUSAL_LM", "SEQ_2_SEQ_LM"), strict=True))


def is_stock_script(model: Any, tasks: Any, dataset: Any) -> bool:
    """A task model (or a `model_init`) with one tokenised dataset, and no `tasks`."""
    has_head = model is None or getattr(model, "base_model", model) is not model or hasattr(model, "lm_head")
    if tasks is not None or not has_head or isinstance(dataset, Mapping | str):
        return False
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return dataset is None
    if hasattr(dataset, "iloc") or not len(dataset):
        return False
    first = dataset[0]  # a transform may add the ids, which `column_names` would not show
    return isinstance(first, Mapping) and "input_ids" in first


def with_adapter(stock: Any, peft_config: Any) -> Any:
    """The model as `peft.get_peft_model` wraps it, with its head left trainable."""
    config = lora_config(peft_config)
    if stock is None:
        raise UserError("With model_init, apply peft.get_peft_model inside it instead of passing peft_config.")
    config.task_type = config.task_type or _PEFT_TASKS[_family_of_kinds(stock)]
    return get_peft_model(stock, config)


def as_one_task(stock: PreTrainedModel, dataset: Any, collator: Collator) -> MultiTaskModel:
    """A model that shares every layer with `stock`, so that training it trains `stock`."""
    root = stock
    stock = stock.get_base_model() if hasattr(stock, "get_base_model") else stock  # inside a peft wrapper
    config = stock.config
    first = collator(fetch(dataset, [0]))
    if "labels" not in first:
        raise UserError("The collated batches have no `labels`. Name the label column `label` or `labels`.")
    kind = _family_of_kinds(stock)
    if kind == "classification":
        # The stock heads' own rule, which they also write into the config.
        several = "multi_label_classification" if first["labels"].is_floating_point() else "single_label_classification"
        config.problem_type = config.problem_type or ("regression" if config.num_labels == 1 else several)
        kind = _KINDS[config.problem_type]
    has_classes = kind != "regression" and not KINDS[kind].language_model
    labels = [str(config.id2label[index]) for index in range(config.num_labels)] if has_classes else None
    task, backbone = Task("task", kind=kind, text="input_ids", label="labels", labels=labels), backbone_of(stock)
    if isinstance(root, FSDPModule):
        return _NeverPacked(backbone, [task], heads=[_ShardedHead(root, stock, backbone)])
    return MultiTaskModel(backbone, [task], heads=[Head(stock, backbone)])


class _NeverPacked(MultiTaskModel):
    can_pack = False  # a packed pass would call the backbone on its own


class _ShardedHead(Head):
    """Calls the very model that FSDP wraps, since only that gathers the parameters."""

    def __init__(self, root: Any, stock: PreTrainedModel, backbone: PreTrainedModel) -> None:
        super().__init__(stock, backbone)
        self.stock.__class__ = stock_class(stock)  # FSDP does not know this twin
        self._root = (root,)

    def forward(self, features: Tensor | None = None, *, choices: bool = False, **inputs: Tensor) -> Tensor:
        logits = self._root[0](**inputs, return_dict=True).logits
        if not logits.requires_grad:  # no backward will do it
            reshard(self._root[0])
        return logits


def _family_of_kinds(stock: PreTrainedModel) -> str:
    for kind, mapping in _MAPPINGS.items():
        if type(stock.config) in mapping and stock_class(stock) is mapping[type(stock.config)]:
            return kind
    raise UserError(
        f"A {type(stock).__name__} cannot be trained as it is: only transformers' own models for sequence and token "
        "classification, causal language modelling and seq2seq can. To use its backbone, pass tasks=[Task(…)]."
    )
