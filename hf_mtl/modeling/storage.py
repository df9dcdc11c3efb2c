"""The files of a saved model, and stock exports.

The backbone is an ordinary transformers checkpoint, so transformers keeps it loadable. Beside it lie the heads and a
manifest, which is written last.
"""

import copy
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .. import __version__
from ..errors import UserError
from ..tasks import Task, TaskKind
from . import adapters
from .heads import Head, stock_model

FORMAT_VERSION = 1
MANIFEST = "hf_mtl.json"
HEADS = "heads.safetensors"


def write(
    folder: Path,
    backbone: PreTrainedModel,
    state: Mapping[str, Tensor],
    tasks: Sequence[Task],
    tokenizer: PreTrainedTokenizerBase | None,
) -> None:
    """`state` is a `MultiTaskModel`'s state dictionary."""
    folder.mkdir(parents=True, exist_ok=True)
    shared, heads = (
        {n.removeprefix(p): t for n, t in state.items() if n.startswith(p)} for p in ("backbone.", "heads.")
    )
    backbone.save_pretrained(folder, state_dict=adapters.base_state(shared))
    if adapters.has_adapter(backbone):
        adapters.write_adapter(folder, backbone, shared)
    save_file({name: tensor.contiguous() for name, tensor in heads.items()}, folder / HEADS)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    manifest = {
        "format_version": FORMAT_VERSION,
        "hf_mtl_version": __version__,
        "has_tokenizer": tokenizer is not None,
        "has_adapter": adapters.has_adapter(backbone),
        "tasks": [task.to_json() for task in tasks],
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, ensure_ascii=False), encoding="utf-8")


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
    backbone = AutoModel.from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
    if json.loads((folder / MANIFEST).read_bytes())["has_adapter"]:
        adapters.read_adapter(folder, backbone)
    return backbone


def read_heads(folder: Path, heads: nn.Module) -> None:
    heads.load_state_dict(load_file(folder / HEADS))


def read_state(folder: Path) -> dict[str, Tensor]:
    """The saved `MultiTaskModel`'s state dictionary."""
    heads = {f"heads.{name}": tensor for name, tensor in load_file(folder / HEADS).items()}
    return read_backbone(folder).state_dict(prefix="backbone.") | heads


def export(
    folder: Path,
    backbone: PreTrainedModel,
    heads: Sequence[tuple[Task, Head]],
    tokenizer: PreTrainedTokenizerBase | None,
) -> dict[str, Path]:
    targets = {task.name: folder / task.name for task, _ in heads}
    if folder.is_file():
        raise UserError(f"{folder} is a file. Export to a folder.")
    for target in targets.values():
        if target.is_file() or (target.is_dir() and any(target.iterdir())):
            raise UserError(f"{target} already exists. Export to another folder, or remove it first.")
    folder.mkdir(parents=True, exist_ok=True)
    shared = adapters.merged_state(backbone)
    for task, head in heads:
        stock = stock_model(task, backbone).to(backbone.dtype)
        base = {f"{stock.base_model_prefix}.{name}": shared[name] for name in stock.base_model.state_dict()}
        stock.load_state_dict(base | head.stock.state_dict())
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            staged = Path(scratch) / task.name
            stock.save_pretrained(staged)
            if tokenizer is not None:
                truncating = copy.deepcopy(tokenizer)
                truncating.model_max_length = task.max_length
                truncating.save_pretrained(staged)
            staged.replace(targets[task.name])
    return targets
