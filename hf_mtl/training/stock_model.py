"""See a stock fine-tuning script's model as a backbone with one head."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    PreTrainedModel,
)
lazy from peft import get_peft_model

from ..errors import UserError
from ..gradients.parameters import ParameterTable
from ..gradients.shards import reshard, stock_class
from ..modeling.adapters import lora_config
from ..modeling.heads import Head, backbone_of
from ..modeling.model import MultiTaskModel
from ..tasks import KINDS, Task

_PROBLEM_TYPES = {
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


def with_adapter(model: Any, peft_config: Any) -> Any:
    """The model as `peft.get_peft_model` wraps it, with its head left trainable."""
    config = lora_config(peft_config)
    if model is None:
        raise UserError("With model_init, apply peft.get_peft_model inside it instead of passing peft_config.")
    config.task_type = config.task_type or _PEFT_TASKS.get(_auto_kind(model) or "")
    if config.task_type is None:
        raise UserError(f"peft cannot tell which layers are a {type(model).__name__}'s head. Set its task_type.")
    return get_peft_model(model, config)


def without_peft(model: Any) -> PreTrainedModel:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_transformers_own(model: Any) -> bool:
    """Whether the model's very class is the one that an `AutoModelFor…` of a kind known here would build."""
    stock = without_peft(model)
    kind = _auto_kind(stock)
    return kind is not None and stock_class(stock) is _MAPPINGS[kind][type(stock.config)]


def stock_task(model: Any, collated: Callable[[], Mapping[str, Tensor]]) -> Task:
    """The task that the model's head serves. Its kind is None if that is none of ours."""
    stock = without_peft(model)
    kind, config = _auto_kind(stock), stock.config
    if kind == "classification":
        problem_type = config.problem_type or ("regression" if config.num_labels == 1 else None)
        if problem_type is None:  # the stock heads' own rule
            several = "labels" in (batch := collated()) and batch["labels"].is_floating_point()
            problem_type = "multi_label_classification" if several else "single_label_classification"
        kind = _PROBLEM_TYPES[problem_type]
    has_classes = kind not in (None, "regression") and not KINDS[kind].language_model
    labels = [str(config.id2label[index]) for index in range(config.num_labels)] if has_classes else None
    return Task("task", kind=kind, text="input_ids", label="labels", labels=labels)


def as_multi_task_model(model: Any, tasks: Sequence[Task]) -> MultiTaskModel:
    """A model that shares every layer with the stock one, so that training it trains that."""
    stock = without_peft(model)
    if problem_type := next((name for name, kind in _PROBLEM_TYPES.items() if kind == tasks[0].kind), None):
        stock.config.problem_type = problem_type  # as the stock heads write it, when they compute a loss
    backbone = backbone_of(stock)
    if isinstance(model, FSDPModule):
        return _NeverPacked(backbone, tasks, heads=[_ShardedHead(model, stock, backbone)] * len(tasks))
    return _OneHead(backbone, tasks, heads=[Head(stock, backbone)] * len(tasks))


class _OneHead(MultiTaskModel):
    def parameter_table(self) -> ParameterTable:
        """Several tasks share the head too."""
        table = super().parameter_table()
        if len(self.tasks) == 1:
            return table
        return ParameterTable([*table.shared, *table.task_specific], {name: [] for name in table.by_task})


class _NeverPacked(_OneHead):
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


def _auto_kind(stock: PreTrainedModel) -> str | None:
    config = type(stock.config)
    return next((kind for kind, auto in _MAPPINGS.items() if config in auto and isinstance(stock, auto[config])), None)
