"""A linear head on the mean of a text's hidden states, and the stock classifier that computes the same."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from ..errors import UserError
from ..tasks import Task
from .families import family
from .heads import BackboneProxy, Head, stock_model

POOLING_LAYER = "hf_mtl_pooling_layer"  # in the config of an export that has one
_GAIN = 2.0**10  # as large as half precision leaves room for


def choose_pooling(task: Task, backbone: PreTrainedModel, default: str) -> str:
    """For a new head. `default` is the run's setting, which only concerns heads for a whole text."""
    is_for_text = task.spec.auto_model is AutoModelForSequenceClassification
    asked, layers = task.pooling or (default if is_for_text else "stock"), getattr(family(backbone), "layers", None)
    if asked == "stock":
        return asked
    if is_for_text and layers and (layers.head_is_tanh or 2 * task.spec.outputs(task) <= backbone.config.hidden_size):
        return "mean"
    if asked == "mean":
        raise task.error(
            "mean pooling could not be exported. It needs a head for a whole text on BERT, RoBERTa, XLM-RoBERTa or "
            "CamemBERT, or with at most half as many labels as hidden units on DistilBERT or ELECTRA. Leave it out."
        )
    return "stock"


def refuse_pooling_layer(config: Any) -> None:
    if getattr(config, POOLING_LAYER, False):
        raise UserError(
            "This model is an export whose last layer only averages the tokens, and training would wreck that layer. "
            "Train on from the run's own folder, or export a run with `pooling: stock`."
        )


class _MeanClassifier(nn.Module):
    """Has the interface of a stock classifier."""

    can_generate = staticmethod(lambda: False)

    def __init__(self, backbone: PreTrainedModel, outputs: int) -> None:
        super().__init__()
        self.config = backbone.config
        self.backbone = BackboneProxy(backbone, nn.Module())
        self.dropout = nn.Dropout(getattr(self.config, "hidden_dropout_prob", getattr(self.config, "dropout", 0.0)))
        self.classifier = nn.Linear(self.config.hidden_size, outputs)
        nn.init.normal_(self.classifier.weight, std=self.config.initializer_range)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, attention_mask: Tensor, **inputs: Any) -> SequenceClassifierOutput:
        hidden = self.backbone(attention_mask=attention_mask, **inputs)[0]
        if hidden.shape[1] > 1:
            hidden = (hidden * attention_mask[..., None]).sum(1, keepdim=True) / attention_mask.sum(1)[:, None, None]
        pooled = functional.layer_norm(hidden[:, 0], hidden.shape[-1:], eps=1e-12)
        return SequenceClassifierOutput(logits=self.classifier(self.dropout(pooled)))


class MeanPoolingHead(Head):
    pools_by_mean = True

    def __init__(self, task: Task, backbone: PreTrainedModel) -> None:
        nn.Module.__init__(self)
        self.stock = _MeanClassifier(backbone, task.spec.outputs(task)).to(backbone.device, backbone.dtype)
        self.alignment = None
        self._parts = {"backbone": backbone}
        self.note_initial_weights(task)

    @torch.no_grad()
    def as_stock(self, task: Task, backbone: PreTrainedModel, shared: Mapping[str, Tensor]) -> PreTrainedModel:
        """A stock classifier reads the first token, so one more encoder layer puts the normalised mean there.

        That layer has no queries or keys, so it attends to all tokens alike. Its residual input is scaled down and
        its values up, which leaves a millionth of the residual. The stock head then acts as one linear layer.
        """
        layers, config = family(backbone).layers, copy.deepcopy(backbone.config)  # type: ignore[union-attr]
        assert layers is not None
        last = config.num_hidden_layers
        config.num_hidden_layers = last + 1
        setattr(config, POOLING_LAYER, True)
        stock = stock_model(task, config).to(backbone.dtype).eval()
        stock.base_model.load_state_dict(shared, strict=False)
        before, added = stock.base_model.get_submodule(layers.stack)[last - 1 :]
        for parameter in before.get_submodule(layers.last_norm).parameters():
            parameter /= _GAIN
        first, second = map(stock.get_submodule, layers.head)
        for module in (*added.modules(), first, second):
            for name, parameter in module.named_parameters(recurse=False):
                parameter.fill_(isinstance(module, nn.LayerNorm) and name == "weight")
        for name in layers.value_path:
            added.get_submodule(name).weight.fill_diagonal_(_GAIN)

        linear, outputs = self.stock.classifier, self.stock.classifier.out_features
        second.bias.copy_(linear.bias)
        if layers.head_is_tanh:  # which is linear near zero
            first.weight.fill_diagonal_(1 / _GAIN / 4)
            second.weight.copy_(linear.weight * _GAIN * 4)
        else:  # for ReLU and GELU, f(x) − f(−x) = x
            first.weight[: 2 * outputs] = torch.cat([linear.weight, -linear.weight])
            second.weight[:, : 2 * outputs] = torch.cat([torch.eye(outputs), -torch.eye(outputs)], 1)
        return stock
