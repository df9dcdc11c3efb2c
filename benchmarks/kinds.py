"""Each task kind on real data with a pretrained model, beside a stock `Trainer` script on the same rows.

python -m benchmarks.kinds [KIND ...]

Both models are scored by the same stock code, ours through its export.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset
from scipy.stats import pearsonr
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from transformers import AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, set_seed

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task, pipeline

from . import shared_data
from .recipe_runs import kept
from .workload import STOCK_HEADS

TINY = "google/bert_uncased_L-2_H-128_A-2"
Row = dict[str, Any]


def _classes(words: Any, task: Task, row: Row) -> Row:
    return {**words(row["text"]), "labels": (task.labels or []).index(row["label"])}


def _label_sets(words: Any, task: Task, row: Row) -> Row:
    return {**words(row["text"]), "labels": [float(label in row["labels"]) for label in task.labels or ()]}


def _scores(words: Any, task: Task, row: Row) -> Row:
    return {**words(row["text"], row["text_pair"]), "labels": float(row["label"])}


def _tags(words: Any, task: Task, row: Row) -> Row:
    encoded, known = words(row["tokens"], is_split_into_words=True), task.labels or []
    labels = [-100] * len(encoded["input_ids"])
    for word, tag in enumerate(row["tags"]):
        if (span := encoded.word_to_tokens(word)) and tag in known:
            labels[span.start] = known.index(tag)
    return {**encoded, "labels": labels}


def _choices(words: Any, task: Task, row: Row) -> Row:
    return {**words([f"{row['text']} {row['question']}"] * 2, row["choices"]), "labels": row["label"]}


def _spans(words: Any, task: Task, row: Row) -> Row:
    encoded, start = words(row["question"], row["context"]), row["answers"]["answer_start"][0]
    ends = (start, start + len(row["answers"]["text"][0]) - 1)
    first, last = (encoded.char_to_token(end, sequence_index=1) for end in ends)
    return {**encoded, "start_positions": first, "end_positions": last}


def _unlabelled(words: Any, task: Task, row: Row) -> Row:
    return {**words(row["source"])}


def _continuations(words: Any, task: Task, row: Row) -> Row:
    encoded = words(row["source"] + words.eos_token)
    return {**encoded, "labels": encoded["input_ids"]}


def _translations(words: Any, task: Task, row: Row) -> Row:
    return {**words(task.prefix + row["source"], text_target=row["target"])}


Outputs = list[tuple[Any, Any]]  # each batch, with the model's output


def _joined(outputs: Outputs) -> tuple[Any, Any]:
    labels = torch.cat([batch["labels"].flatten() for batch, _ in outputs])
    return labels, torch.cat([output.logits.flatten() for _, output in outputs]).view(len(labels), -1)


def _accuracy(outputs: Outputs) -> float:
    labels, logits = _joined(outputs)
    return accuracy_score(labels, logits.argmax(1))


def _tag_f1(outputs: Outputs) -> float:
    labels, logits = _joined(outputs)
    labels, guesses = labels[labels >= 0], logits[labels >= 0].argmax(1)
    return f1_score(labels, guesses, labels=np.setdiff1d(labels, labels.mode().values), average="micro")


def _mean_loss(outputs: Outputs) -> float:
    return float(np.mean([output.loss for _, output in outputs]))


_METRICS: dict[str, Callable[[Outputs], float]] = {
    "accuracy": _accuracy,
    "micro AUROC": lambda outputs: roc_auc_score(*_joined(outputs)),
    "Pearson": lambda outputs: pearsonr(*(own.flatten() for own in _joined(outputs)))[0],
    "word F1": _tag_f1,
    "loss": _mean_loss,
    "perplexity": lambda outputs: math.exp(_mean_loss(outputs)),
}


@dataclass
class Case:
    data: str
    encode: Callable[[Any, Task, Row], Row]
    metric: str
    collator: str = "DataCollatorWithPadding"
    model: str = TINY
    steps: int = 200
    batch_size: int = 16
    learning_rate: float = 1e-3
    test_rows: int = 500
    seeds: int = 3
    columns: tuple[tuple[str, str], ...] = ()


_LARGE: dict[str, Any] = {"steps": 30, "batch_size": 8, "learning_rate": 2e-4, "test_rows": 96, "seeds": 2}
CASES = {
    "classification": Case("trec", _classes, "accuracy"),
    "multi_label": Case("goemotions", _label_sets, "micro AUROC", learning_rate=3e-3),
    "regression": Case("stsb", _scores, "Pearson", learning_rate=3e-4),
    "token_classification": Case(
        "snips",
        _tags,
        "word F1",
        "DataCollatorForTokenClassification",
        learning_rate=3e-3,
        columns=(("label", "tags"),),
    ),
    "question_answering": Case("xquad_en", _spans, "loss", steps=100, batch_size=8),
    "masked_lm": Case("multi30k", _unlabelled, "perplexity", steps=60, test_rows=160, columns=(("text", "source"),)),
    "causal_lm": Case(
        *("multi30k", _continuations, "perplexity", "DataCollatorForSeq2Seq", "distilbert/distilgpt2"),
        **_LARGE,
        columns=(("text", "source"), ("label", "source")),
    ),
    "seq2seq": Case(
        *("multi30k", _translations, "perplexity", "DataCollatorForSeq2Seq", "google-t5/t5-small"),
        **_LARGE,
        columns=(("prefix", "translate English to German: "), ("metric", "perplexity")),
    ),
    "multiple_choice": Case(
        *("copa", _choices, "accuracy", "DataCollatorForMultipleChoice", "sentence-transformers/all-MiniLM-L6-v2"),
        steps=150,
        learning_rate=1e-4,
        seeds=2,
    ),
}


def _rows(case: Case, split: str) -> Dataset:
    rows = shared_data.load(case.data, split)
    if "context" in rows.column_names:  # one window each, which a stock script reads in the same way
        rows = rows.select([row for row, text in enumerate(rows["context"]) if len(text) < 900])
    return rows.take(min(len(rows), case.steps * case.batch_size if split == "train" else case.test_rows))


def _without_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def measure(kind: str, seed: int, paired: bool) -> dict[str, float]:
    case = CASES[kind]
    train, test = _rows(case, "train"), _rows(case, "test")
    settings: dict[str, Any] = {
        "max_steps": case.steps,
        "per_device_train_batch_size": case.batch_size,
        "learning_rate": case.learning_rate,
        "seed": seed,
        "save_strategy": "no",
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential" if paired else "random",
    }
    with tempfile.TemporaryDirectory() as scratch:
        tasks = [Task("task", kind=kind, **dict(case.columns))]  # type: ignore[arg-type]
        ours = MultiTaskTrainer(
            case.model, MultiTaskConfig(f"{scratch}/a", **STOCK_HEADS, **settings), train_dataset=train, tasks=tasks
        )
        ours.remove_callback(PrinterCallback)
        start = ours.model.export(f"{scratch}/start")["task"] if paired else case.model
        if paired:
            _without_dropout(ours.model)
        ours.train()
        [task] = ours.tasks
        folder = ours.model.export(f"{scratch}/export")[task.name]
        words, exported = AutoTokenizer.from_pretrained(folder), task.spec.auto_model.from_pretrained(folder)
        encode = partial(case.encode, words, task)

        def collator() -> Any:
            if kind == "masked_lm":
                return transformers.DataCollatorForLanguageModeling(words, seed=seed + 1)
            return getattr(transformers, case.collator)(words)

        @torch.no_grad()
        def score(model: Any, rows: Dataset = test, metric: str = case.metric) -> float:
            size = 1 if kind == "question_answering" else 16  # the stock loss would let padding compete as an answer
            features, collate, outputs = list(map(encode, rows)), collator(), []
            for start in range(0, len(features), size):
                batch = collate(features[start : start + size])
                output = model.eval()(**batch)
                outputs.append((batch, type(output)(loss=output.loss) if task.spec.language_model else output))
            return float(_METRICS[metric](outputs))

        if kind == "masked_lm":  # the two draw different masks, so compare a filled one
            text = "A man is riding a [MASK]."
            [filled] = pipeline(ours.model)(text)[task.name]["score"]
            gaps = [filled - transformers.pipeline("fill-mask", str(folder))(text)[0]["score"]]
        else:
            singles = [test.select([row]) for row in range(4)]
            gaps = [ours.evaluate(one)["eval_loss"] - score(exported, one, "loss") for one in singles]
        found = {"ours": score(exported), "export_gap": float(np.abs(gaps).max())}

        set_seed(seed)
        model = task.spec.auto_model.from_pretrained(start, **task.spec.head_config(task))
        if paired:
            _without_dropout(model)
        found["untrained"] = score(model)
        arguments = TrainingArguments(f"{scratch}/b", **settings)
        stock = Trainer(model, arguments, collator(), list(map(encode, train)))
        stock.remove_callback(PrinterCallback)
        stock.train()
        return found | {"stock": score(model)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(CASES))
    parser.add_argument("--results", type=Path, default=Path("runs/kinds"), help="finished runs stay here")
    parser.add_argument("--seeds", type=int, help="by default 3 for BERT-tiny, otherwise 2")
    parser.add_argument("--paired", action="store_true", help="the same new head and row order, and no dropout layers")
    args = parser.parse_args()
    results = args.results / "paired" if args.paired else args.results
    for kind in args.kinds or CASES:
        case = CASES[kind]
        seeds = range(args.seeds or case.seeds)
        runs = [kept(results / f"{kind}-{seed}.json", partial(measure, kind, seed, args.paired)) for seed in seeds]
        cells = [", ".join(f"{run[name]:.3f}" for run in runs) for name in ("untrained", "stock", "ours")]
        gap = max(run["export_gap"] for run in runs)
        print(f"| `{kind}` | {case.data} | {case.metric} | {' | '.join(cells)} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main()
