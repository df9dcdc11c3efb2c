"""One stock transformers checkpoint for each task."""

import copy
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import UserError
from ..reporting.card import write_stock_card
from ..storage.atomic_write import writing
from ..tasks import Task
from . import adapters, probe, vocabulary
from .heads import stock_model
from .mean_pooling import MeanPoolingHead
from .network import MultiTaskNetwork
from .padded import Padding

logger = logging.getLogger("hf_mtl")


def export(folder: Path, model: MultiTaskNetwork, names: Sequence[str] | None) -> dict[str, Path]:
    tasks = [model.task(name) for name in names] if names else model.tasks
    targets = {task.name: folder / task.name for task in tasks}
    if folder.is_file():
        raise UserError(f"{folder} is a file. Export to a folder.")
    for target in targets.values():
        if target.is_file() or (target.is_dir() and any(target.iterdir())):
            raise UserError(f"{target} already exists. Export to another folder, or remove it first.")
    folder.mkdir(parents=True, exist_ok=True)
    shared = adapters.merged_state(model.backbone)
    for task in tasks:
        with writing(targets[task.name]), tempfile.TemporaryDirectory(dir=folder) as scratch:
            staged = Path(scratch) / task.name
            _stock(model, task, shared).save_pretrained(staged)
            if model.tokenizer is not None:
                _tokenizer(model, task, model.tokenizer).save_pretrained(staged)
                vocabulary.warn_of_other_class(staged, model.tokenizer, model.config.model_type)
            staged.replace(targets[task.name])
        write_stock_card(targets[task.name], model.record, task)
    return targets


def _tokenizer(model: MultiTaskNetwork, task: Task, given: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """It pads on a side on which padding changes no answer."""
    tokenizer, padding = copy.deepcopy(given), model.padding(task)
    if task.spec.name == "causal_lm" and probe.exact_padding(model, task, [Padding.LEFT]) is Padding.LEFT:
        padding = Padding.LEFT  # as `generate` needs
    if padding.side is None:
        logger.warning("Padding changes this model's answers. Give the export of %r one text at a time.", task.name)
    tokenizer.model_max_length, tokenizer.padding_side = task.max_length, padding.side or tokenizer.padding_side
    vocabulary.keep_when_saved(tokenizer)
    return tokenizer


@torch.no_grad()
def _stock(model: MultiTaskNetwork, task: Task, shared: Mapping[str, Tensor]) -> PreTrainedModel:
    head = model.head(task.name)
    if isinstance(head, MeanPoolingHead):
        stock = head.as_stock(task, model.backbone, shared)
    else:
        stock = _with_stock_head(model, task, shared)
    if head.alignment is not None:
        table = stock.get_input_embeddings().weight
        table.copy_(table @ head.alignment.weight.T.to(table))
    if model.bottleneck is not None:
        model.bottleneck.fold_into(stock, torch.ones((1, 1, 2) if task.spec.reads == "sequences" else (1, 2)).long())
    return stock


def _with_stock_head(model: MultiTaskNetwork, task: Task, shared: Mapping[str, Tensor]) -> PreTrainedModel:
    head = model.head(task.name)
    stock = stock_model(task, model.backbone.config).to(model.backbone.dtype).eval()
    stock.config.use_cache = task.spec.language_model  # `Trainer` turns it off
    if stock.can_generate():
        stock.generation_config = copy.deepcopy(head.stock.generation_config)
        stock.generation_config.use_cache = True
    prefix = "" if stock.base_model is stock else f"{stock.base_model_prefix}."
    state = {prefix + name: tensor for name, tensor in shared.items()} | adapters.head_state(head.stock, model.backbone)
    firsts: dict[Tensor, str] = {}
    for name, parameter in list(stock.named_parameters(remove_duplicate=False)):
        # What the config says is tied may be apart: in Flan-T5's checkpoint, or after merging an adapter into one.
        if (first := firsts.setdefault(parameter, name)) != name and not torch.equal(state[name], state[first]):
            layer, _, attribute = name.rpartition(".")
            setattr(stock.get_submodule(layer), attribute, torch.nn.Parameter(parameter.clone()))
    stock.load_state_dict({name: state[name] for name in stock.state_dict()})
    return stock
