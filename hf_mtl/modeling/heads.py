"""A task's head: the stock task model, with a socket where its backbone would be.

So a head computes exactly what its export will, whatever the architecture.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from ..errors import UserError
from ..tasks import Task


class Socket(nn.Module):
    """Stands in for the shared backbone: calls it, or answers with hidden states that are already computed."""

    def __init__(self, backbone: PreTrainedModel, replaced: nn.Module) -> None:
        super().__init__()
        # T5's tagger takes the encoder alone. In a tuple, the backbone's parameters do not count as the head's.
        encoder_only = backbone.config.is_encoder_decoder and not hasattr(replaced, "decoder")
        self._backbone = (backbone.get_encoder() if encoder_only else backbone,)
        self._pools = getattr(replaced, "pooler", None) is not None
        self.hidden: Tensor | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (backbone,) = self._backbone
        if self.hidden is None:
            return backbone(*args, **kwargs)
        pooled = backbone.pooler(self.hidden) if self._pools else None
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=self.hidden, pooler_output=pooled)


class Head(nn.Module):
    def __init__(self, stock: PreTrainedModel, backbone: PreTrainedModel) -> None:
        """Share `stock`'s own layers. `stock` itself stays whole."""
        super().__init__()
        self.stock = copy.copy(stock)
        vars(self.stock).pop("forward", None)  # a wrapper bound to the original
        self.stock._modules = {**stock._modules, stock.base_model_prefix: Socket(backbone, stock.base_model)}

    @classmethod
    def new(cls, task: Task, backbone: PreTrainedModel) -> "Head":
        with torch.device("meta"):
            head = cls(stock_model(task, backbone), backbone)
        head.to_empty(device="cpu").float()
        for module in head.stock.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        head.stock.apply(head.stock._init_weights)
        return head.to(backbone.device, backbone.dtype)

    @property
    def pools_by_mean(self) -> bool:
        return getattr(self.stock.config, "classifier_pooling", None) == "mean"

    def forward(self, features: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """Logits from `features` [units, width] or else from a padded batch."""
        socket = getattr(self.stock, self.stock.base_model_prefix)
        if features is not None:
            socket.hidden = features[:, None]
            inputs = {"inputs_embeds": socket.hidden}
        try:
            logits = self.stock(**inputs, return_dict=True).logits
            return logits if features is None else logits.flatten(1)
        finally:
            socket.hidden = None


def stock_model(task: Task, backbone: PreTrainedModel) -> PreTrainedModel:
    """A new stock model for the task, of the backbone's architecture."""
    config = copy.deepcopy(backbone.config)
    for name, value in task.spec.head_config(task).items():
        setattr(config, name, value)
    auto_model = task.spec.auto_model
    if type(config) not in auto_model._model_mapping:
        raise UserError(
            f"Task {task.name!r} is {task.spec.name}, but transformers has no {auto_model.__name__} for "
            f"{config.model_type} models. Choose another backbone."
        )
    return auto_model.from_config(config)
