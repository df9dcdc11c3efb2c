"""Tiny random models and learnable made-up data, which need no network."""

import copy
import string
from functools import cache

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModel, BertTokenizer, TrainerCallback

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task
from hf_mtl.config import PLAIN_SETTINGS

ANIMALS = ["cat", "dog", "horse", "zebra"]  # "zebra" is spelled out in letters
FILLER = ["the", "a", "saw", "runs", "near", "big", "old", "today", "quietly"]
MOODS = ["good", "bad", "fine"]
_SYMBOLS = string.ascii_lowercase + string.digits
VOCABULARY = list(
    dict.fromkeys(
        [
            *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
            *(*ANIMALS[:3], *FILLER[:-1], *MOODS, *_SYMBOLS, *string.punctuation),
            *(f"##{symbol}" for symbol in _SYMBOLS),
        ]
    )
)

_SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
_CONFIGS = {
    "distilbert": {"dim": 24, "n_layers": 2, "n_heads": 2, "hidden_dim": 40},
    "modernbert": {
        **_SIZES,
        "local_attention": 6,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 2,
        "sep_token_id": 3,
    },
    "roberta": {**_SIZES, "type_vocab_size": 2},
    "mobilebert": {**_SIZES, "embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 1},
    "albert": {**_SIZES, "embedding_size": 16},
    "deberta-v2": {
        **_SIZES,
        "relative_attention": True,
        "position_biased_input": False,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 8,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pooler_hidden_size": 24,
    },
    "xlm-roberta": {**_SIZES, "type_vocab_size": 2},
    "electra": {**_SIZES, "embedding_size": 16},
    "llama": {**_SIZES, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen2": {
        **_SIZES,
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "qwen3": {**_SIZES, "num_key_value_heads": 1, "head_dim": 8},
    "bart": {
        "d_model": 24,
        "decoder_start_token_id": 3,
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 40))
        },
    },
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 2},
    "t5": {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
}


def tokenizer():
    return BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})


def config(family="bert", dropout=0.0, **options):
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    settings = {"vocab_size": len(VOCABULARY), "initializer_range": 0.2, **ids, **_CONFIGS.get(family, _SIZES)}
    made = AutoConfig.for_model(family, **{**settings, **options})
    for name, value in made.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(made, name, dropout)
    made.classifier_dropout = dropout
    return made


def backbone(family="bert", dropout=0.0, seed=0, **options):
    torch.manual_seed(seed)
    return AutoModel.from_config(config(family, dropout, **options))


def sentences(rows=48, seed=0):
    """Sentences of uneven length, with a label column of each kind."""
    return copy.deepcopy(_sentences(rows, seed))


@cache
def _sentences(rows, seed):
    random = np.random.default_rng(seed)
    made = []
    for row in range(rows):
        mood = MOODS[row % 3]
        tokens = [str(word) for word in random.choice(ANIMALS + FILLER, random.integers(1, 12))]
        tokens.insert(random.integers(len(tokens) + 1), mood)
        made.append(
            {
                "text": " ".join(tokens),
                "other": " ".join(random.choice(FILLER, random.integers(1, 5))),
                "tokens": tokens,
                "mood": mood,
                "tags": ["B-animal" if word in ANIMALS else "O" for word in tokens],
                "animals": sorted(set(tokens) & set(ANIMALS)),
                "size": len(tokens) / 4 + 0.01,
            }
        )
    return Dataset.from_list(made)


def four_tasks(auxiliary=()):
    """One task of each kind, one of them on pairs."""
    tasks = [
        Task("mood", text="text", label="mood"),
        Task("tags", text="tokens", label="tags"),
        Task("animals", text="text", label="animals"),
        Task("size", text="text", text_pair="other", label="size"),
    ]
    for task in tasks:
        task.role = "auxiliary" if task.name in auxiliary else "primary"
    return tasks


def datasets(tasks, rows=48, seed=0):
    """Other rows for each task."""
    return {task.name: sentences(rows, seed + number) for number, task in enumerate(tasks)}


# Most tests compare with stock models, or count steps and rows.
UNTUNED = ("per_device_train_batch_size", "num_train_epochs", "warmup_steps", "pooling", "head_init")
UNTUNED += ("head_learning_rate_factor", "tune_thresholds")


def arguments(output_dir, **settings):
    quiet = {"disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no", "use_cpu": True}
    plain = {"max_steps": 3, "learning_rate": 1e-2, "gradient_method": "sum"}
    plain |= {name: PLAIN_SETTINGS[name] for name in UNTUNED}
    return MultiTaskConfig(str(output_dir), **{**quiet, **plain, **settings})


def trainer(output_dir, tasks=None, train=None, *, model=None, given=None, **settings):
    """`given` holds further constructor arguments; `settings` go to the config."""
    tasks = tasks or four_tasks()
    return MultiTaskTrainer(
        model or backbone(),
        arguments(output_dir, **settings),
        train_dataset=datasets(tasks) if train is None else train,
        processing_class=tokenizer(),
        tasks=tasks,
        **(given or {}),
    )


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


class Gradients(TrainerCallback):
    """Keeps each step's `.grad`, and each slot's gradient behind it."""

    def __init__(self, trainer):
        self.trainer = trainer
        self.updates, self.slots = [], []
        trainer.add_callback(self)

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.step = self.trainer.run.step
        store = self.step.combiner.store
        self.updates.append({p: p.grad.clone() for p in model.parameters() if p.grad is not None})
        self.slots.append([{p: g.clone() for p, g in store.gradient(slot).items()} for slot in range(store.slots)])


def observe_one_step(output_dir, tasks, train, **settings):
    """One step over all rows that leaves the weights as they are."""
    rows = len(next(iter(train.values())))
    still = {"learning_rate": 0.0, "max_grad_norm": 0.0, "max_steps": 1, "per_device_train_batch_size": rows}
    made = trainer(output_dir, tasks, train, **{**still, **settings})
    seen = Gradients(made)
    made.train()
    return made, seen
