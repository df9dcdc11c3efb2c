"""The private names of transformers that are used, and that they are used in one module."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import trl
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, Trainer, TrainingArguments
from transformers.distributed import fsdp
from transformers.models.t5.modeling_t5 import T5Attention

from hf_mtl import MultiTaskMixin, compat

OWNERS = Trainer, TrainingArguments, PreTrainedModel, PreTrainedConfig, AutoModel, T5Attention, fsdp
LIBRARY = "\n".join(map(inspect.getsource, OWNERS))
OVERRIDES = [name for name in vars(compat.TrainerHooks) if re.match("_[a-z]", name)]


def private_names(path):
    """Those read from other objects than `self`, or spelled in a string."""
    found = set()
    for node in ast.walk(ast.parse(Path(path).read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
    return {name for name in found if re.fullmatch(r"_[A-Za-z]\w+", name)}


@pytest.mark.parametrize("name", OVERRIDES)
def test_the_trainer_still_calls_what_is_overridden(name):
    assert f"self.{name}(" in inspect.getsource(Trainer)
    theirs, ours = (inspect.signature(getattr(cls, name)).parameters for cls in (Trainer, compat.TrainerHooks))
    named = [parameter for parameter in ours if parameter not in ("args", "kwargs")]
    assert list(theirs)[: len(named)] == named
    assert len(theirs) == len(named) or "kwargs" in ours


@pytest.mark.parametrize("name", sorted(private_names(compat.__file__)))
def test_the_library_still_has_what_is_used(name):
    assert re.search(rf"\b{name}\b", LIBRARY) or re.search(rf"\b{name}\b", inspect.getsource(trl.SFTTrainer))


def test_no_other_module_uses_a_private_name_of_the_library():
    private = set(re.findall(r"\.(_[A-Za-z]\w+)", LIBRARY)) | {name for owner in OWNERS for name in vars(owner)}
    private = {name for name in private if re.match("_[A-Za-z]", name)} | private_names(compat.__file__)
    private -= set(dir(torch.nn.Module()))
    for path in Path(compat.__file__).parent.rglob("*.py"):
        if path.name != "compat.py":
            assert not private & private_names(path), path
    assert not private & vars(MultiTaskMixin).keys()
