"""Checkpoints of a model whose class is the user's, which `from_pretrained` may be unable to build."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import UserError
from ..storage import model_files
from .scripts import is_plain_module, is_users_class


def name_or_path(model: Any) -> str:
    return getattr(getattr(model, "config", None), "name_or_path", "")


def module_weights(checkpoint: Path, model: nn.Module) -> dict[str, Tensor] | None:
    """None leaves it to `from_pretrained`, since transformers may have saved them under other names."""
    if not is_users_class(model):
        return None
    saved = {k: v for name in model_files.weights(checkpoint) for k, v in load_file(checkpoint / name).items()}
    live = model.state_dict(keep_vars=True)
    # Of tied tensors, `save_pretrained` keeps one.
    found = {
        tensor: saved[name] for name, tensor in live.items() if name in saved and saved[name].shape == tensor.shape
    }
    if missing := [name for name, tensor in live.items() if tensor not in found]:
        if is_plain_module(model):
            raise UserError(f"{checkpoint} has no weights that fit the model's {missing[0]}. Undo the model's change.")
        return None
    return {name: found[tensor] for name, tensor in live.items()}
