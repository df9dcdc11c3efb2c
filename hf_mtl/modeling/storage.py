"""The files of a saved model.

The backbone is an ordinary transformers checkpoint, so transformers keeps it loadable. Beside it lie the heads and a
manifest, which is written last.
"""

import json
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from .. import __version__, hub
from ..errors import UserError
from ..reporting.card import Record, write_whole_card
from ..run_folder import HEADS, MANIFEST
from ..tasks import Task, TaskKind
from ..whole_files import write_whole
from . import adapters
lazy from .model import MultiTaskModel

FORMAT_VERSION = 1


def load(
    cls: type[MultiTaskModel], source: str | PathLike[str], kinds: Sequence[TaskKind], **hub_options: Any
) -> MultiTaskModel:
    folder = hub.local_folder(source, **hub_options)
    model = cls(*read(folder, kinds))
    read_heads(folder, model)
    model.record = Record.read(folder)
    for task in model.tasks if hub.is_remote(source) else ():
        task.metric = None  # it may name an `evaluate` script, which is code
    return model.eval()


def save(folder: Path, model: MultiTaskModel, state: Mapping[str, Tensor]) -> None:
    """`state` is the model's state dictionary, with whole tensors."""
    backbone, tokenizer = model.backbone, model.tokenizer
    folder.mkdir(parents=True, exist_ok=True)
    shared = {name: state[f"backbone.{name}"] for name in backbone.state_dict()}
    backbone.save_pretrained(folder, state_dict=adapters.base_state(shared))
    if adapters.has_adapter(backbone):
        adapters.write_adapter(folder, backbone, shared)
    save_file({name: state[name].contiguous() for name in _own_names(model)}, folder / HEADS)
    for stock in _generators(model):
        stock.generation_config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    manifest = {
        "format_version": FORMAT_VERSION,
        "hf_mtl_version": __version__,
        "has_tokenizer": tokenizer is not None,
        "has_adapter": adapters.has_adapter(backbone),
        "tasks": [task.to_json() for task in model.tasks],
        "bottleneck": model.bottleneck and model.bottleneck.down.out_features,
    }
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=2, ensure_ascii=False))
    write_whole_card(folder, model.record, model.tasks)


def read(folder: Path, kinds: Sequence[TaskKind]) -> tuple[PreTrainedModel, list[Task], PreTrainedTokenizerBase | None]:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} holds no saved hf_mtl model (no {MANIFEST}). Give a finished run's output_dir.")
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {manifest['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade hf_mtl to {manifest['hf_mtl_version']} or later."
        )
    tasks = [Task.from_json(task, kinds) for task in manifest["tasks"]]
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if manifest["has_tokenizer"] else None
    return read_backbone(folder), tasks, tokenizer


def read_backbone(folder: Path) -> PreTrainedModel:
    backbone = AutoModel.from_pretrained(folder, use_safetensors=True, trust_remote_code=False, use_kernels=False)
    if json.loads((folder / MANIFEST).read_bytes())["has_adapter"]:
        adapters.read_adapter(folder, backbone)
    return backbone


def read_heads(folder: Path, model: MultiTaskModel) -> None:
    """Load all that is not the backbone's."""
    if width := json.loads((folder / MANIFEST).read_bytes())["bottleneck"]:
        model.set_bottleneck(width)
    saved = load_file(folder / HEADS)
    for name in saved.keys() - _own_names(model):  # a checkpoint may keep apart what its config says is tied
        layer, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(layer), attribute, nn.Parameter(saved[name].clone()))
    model.load_state_dict({name: saved[name] for name in _own_names(model)}, strict=False)
    for task in model.tasks:
        if task.spec.language_model and adapters.has_adapter(model.backbone):
            model.head(task.name).requires_grad_(False)
    for stock in _generators(model):
        stock.generation_config = GenerationConfig.from_pretrained(folder)


def read_state(folder: Path, model: MultiTaskModel) -> dict[str, Tensor]:
    """The saved state dictionary of a model like this one."""
    saved = read_backbone(folder).state_dict(prefix="backbone.") | load_file(folder / HEADS)
    return {name: saved[first] for name, first in _first_names(model).items()}


def _first_names(model: nn.Module) -> dict[str, str]:
    """For each name in the state dictionary, the first name of the same tensor."""
    firsts: dict[Tensor, str] = {}
    return {name: firsts.setdefault(tensor, name) for name, tensor in model.state_dict(keep_vars=True).items()}


def _own_names(model: nn.Module) -> list[str]:
    return [name for name in dict.fromkeys(_first_names(model).values()) if not name.startswith("backbone.")]


def _generators(model: MultiTaskModel) -> set[PreTrainedModel]:
    stocks = (model.head(task.name).stock for task in model.tasks if task.spec.language_model)
    return {stock for stock in stocks if stock.can_generate()}
