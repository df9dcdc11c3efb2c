"""A task's head: the stock task model, with proxies where its backbone would be.

So a head computes exactly what its export will, whatever the architecture.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel

from .. import compat, kernels
from ..errors import UserError, describe
from ..gradients.shards import full_tensor
from ..tasks import Task
from .adapters import stock_name

_T5_PARTS = ("shared", "encoder", "decoder")


class _PrecomputedOutput:
    """A backbone's output that holds hidden states, and None for whatever else a stock model passes on."""

    def __init__(self, hidden: Tensor, pooled: Tensor | None) -> None:
        self.last_hidden_state, self.pooler_output = hidden, pooled

    def __getitem__(self, place: int) -> Tensor | None:
        return (self.last_hidden_state, self.pooler_output)[place]

    def __getattr__(self, name: str) -> None:
        return None


class BackboneProxy(nn.Module):
    """Stands in for the shared backbone: calls it, or answers with hidden states that are already computed."""

    def __init__(self, target: nn.Module, replaced: nn.Module) -> None:
        """`replaced` is what the stock model has in this place."""
        super().__init__()
        vars(self)["target"] = target  # unregistered, so that its parameters do not count as the head's
        self._pools = getattr(replaced, "pooler", None) is not None
        # Some stock models have only the backbone's first part, such as T5's tagger and Funnel's classifier.
        is_other = isinstance(replaced, PreTrainedModel) and not isinstance(target, type(replaced))
        self._part = type(replaced) if is_other and replaced._modules.keys() < target._modules.keys() else None
        self.hidden: Tensor | None = None
        self.narrow: Callable[[Tensor], Tensor] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(vars(self)["target"], name)  # some stock heads look into their backbone

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        target = vars(self)["target"]
        if (hidden := self.hidden) is None:
            with kernels.replaced_forwards({target: partial(self._part.forward, target)} if self._part else {}):
                output = target(*args, **kwargs)
            if self.narrow is None:
                return output
            hidden = output[0]
        hidden = hidden if self.narrow is None else self.narrow(hidden)
        return _PrecomputedOutput(hidden, target.pooler(hidden) if self._pools else None)


def _name_base(stock: PreTrainedModel) -> PreTrainedModel:
    """Llama 4's `base_model_prefix` names no attribute of its text model."""
    inner = getattr(stock, "model", None)
    if stock.base_model is stock and isinstance(inner, PreTrainedModel) and type(inner.config) is type(stock.config):
        stock.base_model_prefix = "model"
    return stock


def backbone_parts(stock: PreTrainedModel, backbone: PreTrainedModel) -> dict[str, nn.Module]:
    """What of the backbone goes under each of the stock model's attributes."""
    if stock.base_model is stock:  # T5's generating and answering models hold the parts themselves
        return {name: getattr(backbone, name) for name in _T5_PARTS}
    return {stock.base_model_prefix: backbone}


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """The `AutoModel` inside a model, sharing its layers, which from now on are torch's own."""
    # On a GPU transformers would download compiled layers, which need not have a forward mode or survive two backwards.
    model.use_kernels = False
    if (
        _name_base(model).base_model is not model
        or type(model).__name__.endswith("Model")
        or not hasattr(model, "shared")
    ):
        return model.base_model
    with torch.device("meta"):
        backbone = AutoModel.from_config(copy.deepcopy(model.config))
    backbone._modules.update(backbone_parts(model, model))
    return backbone


class Head(nn.Module):
    _initial_weights: Tensor | None = None

    def __init__(self, stock: PreTrainedModel, backbone: PreTrainedModel) -> None:
        """Share `stock`'s own layers, tying to `backbone` what it ties to its own. `stock` itself stays whole."""
        super().__init__()
        self.stock = _shallow(_name_base(stock))
        self.alignment: nn.Linear | None = None
        self._parts = backbone_parts(stock, backbone)
        ours = {stock_name(name): parameter for name, parameter in backbone.named_parameters(remove_duplicate=False)}
        base = stock.base_model.named_parameters(remove_duplicate=False)
        tied = {parameter: ours[name] for name, parameter in base if name in ours}
        for name, part in self._parts.items():
            self.stock._modules[name] = BackboneProxy(part, getattr(stock, name))
        for module in self.stock.modules():
            module._parameters.update({name: tied[p] for name, p in module._parameters.items() if p in tied})

    @classmethod
    def new(cls, task: Task, backbone: PreTrainedModel) -> Head:
        with torch.device("meta"):
            stock = stock_model(task, backbone.config)
        parts = backbone_parts(stock, backbone)
        layers = list(nn.ModuleList(child for name, child in stock.named_children() if name not in parts).modules())
        base = set(nn.ModuleList(getattr(stock, name) for name in parts).parameters())
        fresh: dict[Tensor, nn.Parameter] = {}  # by hand: `to_empty` would undo the ties
        for module in (stock, *layers):
            for name, parameter in module.named_parameters(recurse=False):
                if parameter not in base:
                    module._parameters[name] = fresh.setdefault(parameter, nn.Parameter(torch.zeros(parameter.shape)))
            module._buffers.update(
                {n: torch.zeros(b.shape, dtype=b.dtype) for n, b in module.named_buffers(recurse=False)}
            )
        for module in (*layers, stock):
            getattr(module, "reset_parameters", lambda: None)()
            compat.init_weights(stock, module)
        head = cls(stock, backbone).to(backbone.device, backbone.dtype)
        head.note_initial_weights(task)
        return head

    def note_initial_weights(self, task: Task) -> None:
        if layer := self.output_layer(task):
            self._initial_weights = layer.weight.detach()[0].to("cpu", copy=True)

    def is_new(self, task: Task) -> bool:
        """Whether nothing has been trained or loaded into it. Under FSDP, every rank must call this."""
        layer, initial = self.output_layer(task), self._initial_weights
        return layer is not None and initial is not None and torch.equal(full_tensor(layer.weight)[0].cpu(), initial)

    @property
    def pools_by_mean(self) -> bool:
        return getattr(self.stock.config, "classifier_pooling", None) == "mean"

    def output_layer(self, task: Task) -> nn.Linear | None:
        """The linear layer that gives the task's logits, unless that is a language model's."""
        outputs = None if task.spec.language_model else task.spec.outputs(task)
        layers = [m for m in self.stock.modules() if isinstance(m, nn.Linear) and m.out_features == outputs]
        return layers[-1] if layers else None

    @property
    def proxies(self) -> list[BackboneProxy]:
        return [getattr(self.stock, name) for name in self._parts]

    def with_backbone(self) -> PreTrainedModel:
        """The stock model with the live backbone plugged in."""
        stock = _shallow(self.stock)
        stock._modules.update(self._parts)
        return stock

    def forward(self, features: Tensor | None = None, *, choices: bool = False, **inputs: Tensor) -> Tensor:
        """The stock model's logits, from `features` [units, width] or else from a padded batch."""
        if features is not None:
            # One-token sequences. T5's row head wants an end token in each.
            end = getattr(self.stock.config, "eos_token_id", None)
            ids = torch.full((len(features), 1), end if isinstance(end, int) else 0, device=features.device)
            ids = ids[:, None] if choices else ids
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            for proxy in self.proxies:
                proxy.hidden = features[:, None]
        try:
            output = self.stock(**inputs, return_dict=True)
        finally:
            for proxy in self.proxies:
                proxy.hidden = None
        logits = output.logits if "logits" in output else torch.stack([output.start_logits, output.end_logits], -1)
        return logits if features is None else logits.flatten(1)


def _shallow(stock: PreTrainedModel) -> PreTrainedModel:
    twin = object.__new__(type(stock))  # `copy` cannot make the class that FSDP gives a model
    vars(twin).update(vars(stock))
    vars(twin).pop("forward", None)  # a wrapper bound to the original
    twin._modules = dict(stock._modules)
    return twin


def stock_model(task: Task, backbone_config: Any) -> PreTrainedModel:
    """A new stock model for the task, of the backbone's architecture."""
    config = copy.deepcopy(backbone_config)
    vars(config).pop("quantization_config", None)
    if reason := task.spec.unfit_for(config):
        raise cannot_serve(task, config, reason)
    for name, value in task.spec.head_config(task).items():
        setattr(config, name, value)
    return _name_base(task.spec.auto_model.from_config(config))


def cannot_serve(task: Task, config: Any, reason: str, remedy: str = "Choose another backbone.") -> UserError:
    return task.error(f"a {config.model_type} model cannot serve {task.spec.name}: {reason}. {remedy}")


@contextmanager
def refusing(task: Task, config: Any, doing: str) -> Iterator[None]:
    """Turn a crash inside transformers' model into a refusal that names it."""
    try:
        yield
    except UserError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise cannot_serve(task, config, f"it fails at {doing} ({describe(error)})") from error
