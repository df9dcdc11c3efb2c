"""One stock transformers checkpoint for each task."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..atomic_write import writing
from ..errors import UserError
from ..tasks import Task
from . import adapters
from .heads import stock_model
lazy from .model import MultiTaskModel


def export(folder: Path, model: MultiTaskModel, tasks: Sequence[Task]) -> dict[str, Path]:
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
                truncating = copy.deepcopy(model.tokenizer)
                truncating.model_max_length = task.max_length
                truncating.save_pretrained(staged)
            staged.replace(targets[task.name])
    return targets


@torch.no_grad()
def _stock(model: MultiTaskModel, task: Task, shared: Mapping[str, Tensor]) -> PreTrainedModel:
    head = model.head(task.name)
    stock = stock_model(task, model.backbone).to(model.backbone.dtype).eval()
    stock.config.use_cache = task.spec.language_model  # `Trainer` turns it off
    if stock.can_generate():
        stock.generation_config = copy.deepcopy(head.stock.generation_config)
        stock.generation_config.use_cache = True
    prefix = "" if stock.base_model is stock else f"{stock.base_model_prefix}."
    state = {prefix + name: tensor for name, tensor in shared.items()} | head.stock.state_dict()
    for name, parameter in list(stock.named_parameters(remove_duplicate=False)):
        # A checkpoint may keep apart what its config says is tied, as Flan-T5's output layer is.
        if parameter is stock.get_input_embeddings().weight and name in head.stock.state_dict():
            embeddings = next(key for key, own in stock.named_parameters() if own is parameter)
            if not torch.equal(state[name], state[embeddings]):
                stock.get_submodule(name.rpartition(".")[0]).weight = torch.nn.Parameter(parameter.clone())
    stock.load_state_dict({name: state[name] for name in stock.state_dict()})
    if head.alignment is not None:
        table = stock.get_input_embeddings().weight
        table.copy_(table @ head.alignment.weight.T.to(table))
    if model.bottleneck is not None:
        model.bottleneck.fold_into(stock, torch.ones((1, 1, 2) if task.spec.reads == "sequences" else (1, 2)).long())
    return stock
