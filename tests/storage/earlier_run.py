"""A tiny run that every release can train. `earlier_releases/` holds what each wrote, and what its model answered.

To add one, put that release's `hf_mtl` first on the path, and run in `earlier_releases/`: python ../earlier_run.py
"""

import json
import shutil
from pathlib import Path

import torch
from datasets import Dataset
from transformers import BertConfig, BertModel, BertTokenizer

import hf_mtl

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "cat", "dog", "runs"]
TEXTS = [f"{mood} {animal}{verb}" for mood in ("good", "bad") for animal in ("cat", "dog") for verb in ("", " runs")]


def trainer(output_dir):
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(vocab_size=len(WORDS), max_position_embeddings=8, initializer_range=0.5, **sizes, **still)
    methods = {"sampler": "exp3", "gradient_method": "metabalance", "learning_rate": 0.01, "optim": "adamw_torch"}
    steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 3}
    tasks = {"mood": "primary", "animal": "primary", "verb": "auxiliary"}
    return hf_mtl.MultiTaskTrainer(
        BertModel(config),
        hf_mtl.MultiTaskConfig(str(output_dir), use_cpu=True, disable_tqdm=True, **methods, **steps),
        train_dataset={name: rows(position) for position, name in enumerate(tasks)},
        processing_class=BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}),
        tasks=[hf_mtl.Task(name, text="text", label="label", role=role) for name, role in tasks.items()],
    )


def rows(position):
    """The label is the text's word at this position."""
    return Dataset.from_list([{"text": text, "label": [*text.split(), "rests"][position]} for text in TEXTS])


if __name__ == "__main__":
    run = Path(hf_mtl.__version__)
    unbroken = trainer(run)
    unbroken.train()
    unbroken.save_model()
    unbroken.save_state()
    shutil.rmtree(run / "checkpoint-4")
    (run / "answers.json").write_text(json.dumps(hf_mtl.pipeline(run)(TEXTS)))
