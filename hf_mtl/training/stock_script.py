"""See a stock fine-tuning script's model and data as one task."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import IterableDataset
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    PreTrainedModel,
)

from ..data.collating import Collator, fetch
from ..errors import UserError
from ..gradients.shards import stock_class
from ..modeling.adapters import lora_config
from ..modeling.heads import Head
from ..modeling.model import MultiTaskModel
from ..tasks import Task

_KINDS = {
    "single_label_classification": "classification",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}


def is_stock_script(model: Any, tasks: Any, dataset: Any) -> bool:
    """A task model (or a `model_init`) with one tokenised dataset, and no `tasks`."""
    has_head = model is None or getattr(model, "base_model", model) is not model
    if tasks is not None or not has_head or isinstance(dataset, Mapping | str):
        return False
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return dataset is None
    columns = getattr(dataset, "column_names", None) or getattr(dataset, "columns", None)
    return "input_ids" in (columns if columns is not None else dataset[0] if len(dataset) else ())


def with_adapter(stock: Any, peft_config: Any) -> Any:
    """The model as `peft.get_peft_model` wraps it, with its head left trainable."""
    config = lora_config(peft_config)
    from peft import get_peft_model

    if stock is None:
        raise UserError("With model_init, apply peft.get_peft_model inside it instead of passing peft_config.")
    tagger = _is_stock(stock, MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING)
    config.task_type = config.task_type or ("TOKEN_CLS" if tagger else "SEQ_CLS")
    return get_peft_model(stock, config)


def as_one_task(stock: PreTrainedModel, dataset: Any, collator: Collator) -> MultiTaskModel:
    """A model that shares every layer with `stock`, so that training it trains `stock`."""
    root = stock
    stock = stock.get_base_model() if hasattr(stock, "get_base_model") else stock  # inside a peft wrapper
    config = stock.config
    first = collator(fetch(dataset, [0]))
    if "labels" not in first:
        raise UserError("The collated batches have no `labels`. Name the label column `label` or `labels`.")
    if _is_stock(stock, MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING):
        kind = "token_classification"
    elif _is_stock(stock, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING):
        # The stock heads' own rule, which they also write into the config.
        several = "multi_label_classification" if first["labels"].is_floating_point() else "single_label_classification"
        config.problem_type = config.problem_type or ("regression" if config.num_labels == 1 else several)
        kind = _KINDS[config.problem_type]
    else:
        raise UserError(
            f"A {type(stock).__name__} cannot be trained as it is: only transformers' own sequence and token "
            "classification models can. To train new heads on its backbone, pass tasks=[Task(…)]."
        )
    labels = None if kind == "regression" else [str(config.id2label[index]) for index in range(config.num_labels)]
    task = Task("task", kind=kind, text="input_ids", label="labels", labels=labels)
    head = _ShardedHead(root, stock) if isinstance(root, FSDPModule) else Head(stock, stock.base_model)
    return MultiTaskModel(stock.base_model, [task], heads=[head])


class _ShardedHead(Head):
    """Calls the very model that FSDP wraps, since only that gathers the parameters."""

    def __init__(self, root: nn.Module, stock: PreTrainedModel) -> None:
        nn.Module.__init__(self)
        self.stock = nn.ModuleList(layer for layer in stock.children() if layer is not stock.base_model)
        self._root = (root,)

    def forward(self, features: Tensor | None = None, **inputs: Tensor) -> Tensor:
        return self._root[0](**inputs, return_dict=True).logits


def _is_stock(model: PreTrainedModel, mapping: Any) -> bool:
    return type(model.config) in mapping and stock_class(model) is mapping[type(model.config)]
