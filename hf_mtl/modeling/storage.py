"""The files of a saved model.

The backbone is an ordinary transformers checkpoint, so transformers keeps it loadable. Beside it lie the heads and a
manifest.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import transformers
from pydantic import TypeAdapter
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from .. import hub
from ..errors import UserError
from ..gradients.shards import stock_class
from ..redaction import without_secrets
from ..reporting.card import Record, write_multitask_card
from ..storage import model_files
from ..storage.formats import MISSING, DamagedFileError, parse_json, read_json, reading, versioned
from ..storage.model_files import HEADS, MANIFEST
from ..tasks import Task, TaskKind
from . import adapters, quantization
from .network import MultiTaskNetwork

_CONFIG = "config.json"


@dataclass
class _Manifest:
    has_tokenizer: bool
    has_adapter: bool
    tasks: list[dict[str, Any]]
    bottleneck: int | None
    has_code: bool | None = None  # whether the backbone or tokenizer has classes of its own; not noted before 0.3.0

    @classmethod
    def read(cls, folder: Path) -> _Manifest:
        with reading(folder / MANIFEST):
            return TypeAdapter(cls).validate_python(read_json(folder / MANIFEST))


def load[Model: MultiTaskNetwork](
    cls: type[Model], source: str | PathLike[str], kinds: Sequence[TaskKind], **hub_options: Any
) -> Model:
    folder = hub.local_folder(source, **hub_options)
    if MANIFEST not in model_files.verify(folder):
        raise UserError(f"{folder} holds no saved hf_mtl model (no {MANIFEST}). Give a finished run's output_dir.")
    manifest = _Manifest.read(folder)
    with reading(folder / MANIFEST):
        tasks = [Task.from_json(task, kinds) for task in manifest.tasks]
    runs_code = bool(model_files.code(folder)) if manifest.has_code is None else manifest.has_code
    if runs_code and not hub_options.get("trust_remote_code"):
        raise UserError(
            f"{source} has Python code of its own, without which it would give other answers. If you trust that code, "
            "pass trust_remote_code=True (to train on, in model_init_kwargs), or --trust_remote_code."
        )
    tokenizer = _read_tokenizer(folder, runs_code) if manifest.has_tokenizer else None
    model = cls(_read_backbone(folder, runs_code), tasks, tokenizer)
    _read_heads(folder, model)
    model.record = Record.read(folder)
    for task in model.tasks if hub.is_remote(source) else ():
        task.metric = None  # it may name an `evaluate` script, which is code
    return model.eval()


def save(folder: Path, model: MultiTaskNetwork, state: Mapping[str, Tensor]) -> None:
    """`state` is the model's state dictionary, with whole tensors."""
    backbone, tokenizer = model.backbone, model.tokenizer
    shared = {name: state[f"backbone.{name}"] for name in backbone.state_dict()}
    with model_files.replacing(folder) as staged:
        with quantization.saving_given_state(backbone), saving_on_any_rank(backbone):
            backbone.save_pretrained(staged, state_dict=adapters.base_state(shared))
        if adapters.has_adapter(backbone):
            adapters.write_adapter(staged, backbone, shared)
        ties = {name: first for name, first in _first_names(model).items() if name != first}
        save_file({name: state[name].contiguous() for name in _head_names(model)}, staged / HEADS, ties)
        for stock in _generators(model):
            stock.generation_config.save_pretrained(staged)
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        manifest = _Manifest(
            has_tokenizer=tokenizer is not None,
            has_adapter=adapters.has_adapter(backbone),
            tasks=[task | {"metric": without_secrets(task["metric"])} for task in map(Task.to_json, model.tasks)],
            bottleneck=model.bottleneck.down.out_features if model.bottleneck else None,
            has_code=any(staged.glob("*.py")),
        )
        (staged / MANIFEST).write_bytes(json.dumps(versioned(vars(manifest)), indent=2, ensure_ascii=False).encode())
        write_multitask_card(staged, model.record, model.tasks)


@contextmanager
def saving_on_any_rank(model: nn.Module) -> Iterator[None]:
    """transformers writes a model only on rank 0, even for a machine with a disk of its own."""
    hook = "should_save_on_this_rank"
    models = [vars(one) for one in model.modules() if isinstance(one, PreTrainedModel) and hook not in vars(one)]
    for attributes in models:
        attributes[hook] = bool
    try:
        yield
    finally:
        for attributes in models:
            del attributes[hook]


def _read_tokenizer(folder: Path, runs_code: bool) -> PreTrainedTokenizerBase:
    with reading(folder / "tokenizer.json"):
        # Knowing the architecture, transformers may take its usual tokenizer class in place of the saved one.
        tokenizer = AutoTokenizer.from_pretrained(folder, config=PreTrainedConfig(), trust_remote_code=runs_code)
    files = tokenizer.vocab_files_names.values()
    if files and not model_files.present(folder, [*files, "tokenizer.json"]):  # transformers makes an empty vocabulary
        raise DamagedFileError(folder / "tokenizer.json", MISSING)
    return tokenizer


def _read_backbone(folder: Path, runs_code: bool) -> PreTrainedModel:
    backbone = _from_pretrained(AutoModel, folder, trust_remote_code=runs_code)
    (saved,) = parse_json(folder / _CONFIG).get("architectures") or [type(backbone).__name__]
    if saved != type(backbone).__name__ and not hasattr(transformers, saved):
        raise UserError(
            f"The backbone in {folder} is a {saved}, whose code was not saved with it. Before loading, import that "
            f"class and call AutoModel.register({type(backbone.config).__name__}, {saved}, exist_ok=True)."
        )
    return backbone


def _from_pretrained(loader: Any, folder: Path, **options: Any) -> PreTrainedModel:
    if "quantization_config" in parse_json(folder / _CONFIG):
        quantization.require_bitsandbytes()
    with reading(folder / _CONFIG):  # the weights are known to be sound
        options |= {"use_safetensors": True, "use_kernels": False}
        backbone, report = loader.from_pretrained(folder, output_loading_info=True, **options)
        if any(name.startswith("pooler.") for name in report["unexpected_keys"]):  # NomicBERT has none unless asked
            backbone = loader.from_pretrained(folder, add_pooling_layer=True, **options)
    quantization.make_trainable(backbone)
    if _Manifest.read(folder).has_adapter:
        with reading(folder / adapters.FOLDER):
            adapters.read_adapter(folder, backbone)
    return backbone


def _read_heads(folder: Path, model: MultiTaskNetwork) -> None:
    """Load all that is not the backbone's."""
    if width := _Manifest.read(folder).bottleneck:
        model.set_bottleneck(width)
    with reading(folder / HEADS):
        saved = load_file(folder / HEADS)
        for name in saved.keys() - _head_names(model):  # a checkpoint may keep apart what its config says is tied
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, nn.Parameter(saved[name].clone()))
        with safe_open(folder / HEADS, "pt") as file:
            ties = file.metadata() or {}
        for name in ties.keys() & _head_names(model):  # heads that the user has tied
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, model.get_parameter(ties[name]))
        model.load_state_dict({name: saved[name] for name in _head_names(model)}, strict=False)
    if adapters.has_adapter(model.backbone):
        adapters.fit_heads(model.backbone, model.language_models)
    for stock in _generators(model):
        with reading(folder / "generation_config.json"):
            stock.generation_config = GenerationConfig.from_pretrained(folder)


def read_state(folder: Path, model: MultiTaskNetwork) -> dict[str, Tensor]:
    """The saved state dictionary of a model like this one."""
    backbone = _from_pretrained(stock_class(model.backbone), folder)
    saved = backbone.state_dict(prefix="backbone.") | load_file(folder / HEADS)
    return {name: saved[first] for name, first in _first_names(model).items()}


def _first_names(model: nn.Module) -> dict[str, str]:
    """For each name in the state dictionary, the first name of the same tensor."""
    firsts: dict[Tensor, str] = {}
    return {name: firsts.setdefault(tensor, name) for name, tensor in model.state_dict(keep_vars=True).items()}


def _head_names(model: nn.Module) -> list[str]:
    return [name for name in dict.fromkeys(_first_names(model).values()) if not name.startswith("backbone.")]


def _generators(model: MultiTaskNetwork) -> list[PreTrainedModel]:
    return [stock for stock in model.language_models if stock.can_generate()]
