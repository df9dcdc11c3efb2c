"""The comparison is like for like: from the same weights, each peer makes our updates."""

import pytest
import torch
from datasets import Dataset
from transformers import BertTokenizer

from benchmarks import steering
from benchmarks.one_head_peers import OneHeadWorkload
from benchmarks.workload import TaskRows
from tests import toys

KINDS = {  # the family, the columns and the labels
    "classification": ("bert", "text", "mood", toys.MOODS),
    "token_classification": ("bert", "tokens", "tags", ["B-animal", "O"]),
    "causal_lm": ("gpt2", "text", "text", None),
    "seq2seq": ("t5", "text", "other", None),
}


def workload_of(kind, folder, arrange):
    family, text, label, labels = KINDS[kind]
    toys.backbone(family).save_pretrained(folder)
    BertTokenizer(vocab=toys.tokenizer().get_vocab(), eos_token="[SEP]").save_pretrained(folder)
    cells = toys.sentences(18)[:]
    task = TaskRows("first", Dataset.from_dict({"text": cells[text], "label": cells[label]}), labels)
    return OneHeadWorkload(str(folder), arrange(task), steps=2, batch_size=6, max_length=128, kind=kind)


def update(name, workload, folder):
    arguments = {**workload.arguments(str(folder / name)), "optim": "sgd", "learning_rate": 0.1}
    trainer = steering.build(name, workload, arguments)
    trained = {key: parameter for key, parameter in trainer.model.named_parameters() if parameter.requires_grad}
    for key, parameter in trained.items():
        if "lora_" in key or "classifier" in key:
            torch.nn.init.normal_(parameter, std=0.2, generator=torch.Generator().manual_seed(0))
    first_layer = [parameter for key, parameter in trained.items() if ".0." in key and "heads." not in key]
    before = torch.nn.utils.parameters_to_vector(first_layer).detach()
    trainer.train()
    return torch.nn.utils.parameters_to_vector(first_layer).detach() - before


@pytest.mark.parametrize("kind", KINDS)
def test_the_stock_trainer_makes_our_updates(kind, tmp_path):
    workload = workload_of(kind, tmp_path / "model", lambda task: [task])
    assert toys.relative_error(update("stock", workload, tmp_path), update("sum", workload, tmp_path)) < 1e-3


@pytest.mark.parametrize(
    ("kind", "ours", "peer"),
    [
        ("classification", "masking", "double backward"),
        ("token_classification", "masking", "double backward"),
        ("classification", "noise projection", "loop"),
        ("causal_lm", "projection", "loop"),
        ("seq2seq", "projection", "loop"),
    ],
)
def test_a_steered_peer_makes_our_updates(kind, ours, peer, tmp_path):
    workload = workload_of(kind, tmp_path / "model", lambda task: steering.noisy_and_trusted(task, 6))
    expected = update(ours, workload, tmp_path)
    assert toys.relative_error(update(peer, workload, tmp_path), expected) < 1e-3
    if ours == "masking":  # something was masked
        workload.tasks.pop()
        assert toys.relative_error(update("stock", workload, tmp_path), expected) > 0.01
