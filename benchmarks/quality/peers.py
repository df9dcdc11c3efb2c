"""What a user could do instead: a linear model on the frozen encoder, a tuned stock `Trainer`, or SetFit."""

import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments
lazy from setfit import SetFitModel
lazy from setfit import Trainer as SetFitTrainer
lazy from setfit import TrainingArguments as SetFitArguments

from .cases import MODELS, Case

SCORED = ("validation", "test")
_AUTO_MODELS = {
    "token_classification": transformers.AutoModelForTokenClassification,
    "multiple_choice": transformers.AutoModelForMultipleChoice,
    "question_answering": transformers.AutoModelForQuestionAnswering,
}
_THRESHOLDS = np.arange(0.1, 0.55, 0.05)
_MOST_TOKENS = 50_000  # that a frozen tagger is fitted on


def features(case: Case, rows: Dataset, tokenizer: Any) -> list[dict[str, Any]]:
    """Each row as the stock examples prepare it. `places` are the tokens that are read, and `spans` their text."""
    classes = case.classes() if case.kind in ("classification", "multi_label", "token_classification") else []
    found = []
    for row in rows:
        text, pair, label = row[case.text], row.get(case.text_pair), row[case.label]
        if case.kind == "token_classification":
            inputs = tokenizer(text, is_split_into_words=True, truncation=True, max_length=512)
            words = inputs.word_ids()
            places = [words.index(word) if word in words else 0 for word in range(len(text))]
            labels = np.full(len(words), -100)
            labels[places] = [classes.index(tag) for tag in label]
            found.append({**inputs, "labels": labels.tolist(), "places": places})
        elif case.kind == "question_answering":
            inputs = tokenizer(text, pair, truncation="only_second", max_length=384, return_offsets_mapping=True)
            places = [token for token, sequence in enumerate(inputs.sequence_ids()) if sequence == 1]
            first = label["answer_start"][0]
            start, end = (
                inputs.char_to_token(at, sequence_index=1) for at in (first, first + len(label["text"][0]) - 1)
            )
            spans = np.array(inputs.pop("offset_mapping"))[places]
            targets = {"start_positions": start or 0, "end_positions": end or 0}
            found.append({**inputs, **targets, "places": places, "spans": spans, "context": pair})
        elif case.kind == "multiple_choice":
            found.append({**tokenizer([f"{text} {row['question']}"] * len(pair), pair), "labels": label})
        else:
            if case.kind == "multi_label":
                label = [float(name in label) for name in classes]
            target = classes.index(label) if case.kind == "classification" else label
            found.append({**tokenizer(text, pair, truncation=True, max_length=512), "labels": target})
    return found


def scores(case: Case, outputs: dict[str, list[np.ndarray]], prepared: dict[str, list[Any]]) -> dict[str, float]:
    """From each row's logits. A multi-label threshold is chosen on validation."""
    classes = np.array(case.classes()) if case.kind not in ("regression", "question_answering") else None

    def decode(logits: np.ndarray, row: dict[str, Any], threshold: float) -> Any:
        match case.kind:
            case "regression":
                return logits.item()
            case "multi_label":
                return classes[logits.ravel() > np.log(threshold / (1 - threshold))].tolist()
            case "token_classification":
                return classes[logits[row["places"]].argmax(1)].tolist()
            case "question_answering":
                starts, ends = logits[row["places"]].T
                allowed = np.tril(np.triu(np.ones((len(starts),) * 2, bool)), 29)
                start, end = divmod(np.where(allowed, starts[:, None] + ends, -np.inf).argmax(), len(starts))
                return row["context"][row["spans"][start, 0] : row["spans"][end, 1]]
        return classes[logits.argmax()].item()

    def score(split: str, threshold: float) -> float:
        guesses = [decode(*pair, threshold) for pair in zip(outputs[split], prepared[split], strict=True)]
        return case.score(guesses, case.rows(split))

    threshold = max(_THRESHOLDS, key=lambda at: score("validation", at)) if case.kind == "multi_label" else 0.5
    return {split: score(split, threshold) for split in SCORED}


def stock(model: str, case: Case, seed: int, learning_rate: float) -> dict[str, float]:
    """Batches of 16 grouped by length, a tenth of warm-up, and more epochs for fewer rows. Times training alone."""
    start = time.process_time()
    transformers.set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(MODELS[model])
    train = features(case, case.rows("train", seed), tokenizer)
    head: dict[str, Any] = {"num_labels": 1} if case.kind == "regression" else {}
    if case.kind in ("classification", "multi_label", "token_classification"):
        head["num_labels"] = len(case.classes())
    auto_model = _AUTO_MODELS.get(case.kind, transformers.AutoModelForSequenceClassification)
    network = auto_model.from_pretrained(MODELS[model], dtype=torch.float32, **head)
    collator = {
        "token_classification": transformers.DataCollatorForTokenClassification,
        "multiple_choice": transformers.DataCollatorForMultipleChoice,
    }.get(case.kind, transformers.DataCollatorWithPadding)(tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            learning_rate=learning_rate,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=32,
            num_train_epochs=round(np.clip(6 * (1000 / len(train)) ** 0.3, 3, 20)),
            warmup_steps=0.1,
            train_sampling_strategy="group_by_length",
            seed=seed,
            **{"save_strategy": "no", "disable_tqdm": True, "use_cpu": True},
        )
        trainer = Trainer(network, args, collator, train)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        seconds = time.process_time() - start
        args.train_sampling_strategy = "sequential"  # or the predictions would come grouped by length too
        prepared = {split: features(case, case.rows(split), tokenizer) for split in SCORED}
        outputs = {split: trainer.predict(rows).predictions for split, rows in prepared.items()}
    if case.kind == "question_answering":
        outputs = {split: np.stack(logits, -1) for split, logits in outputs.items()}
    return scores(case, outputs, prepared) | {"seconds": seconds}


@torch.inference_mode()
def _hidden_states(encoder: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> list[np.ndarray]:
    names = [name for name in tokenizer.model_input_names if name in rows[0]]
    order, states = np.argsort([len(row["input_ids"]) for row in rows]), {}
    for batch in np.array_split(order, len(rows) // 32 + 1):
        inputs = tokenizer.pad([{name: rows[row][name] for name in names} for row in batch], return_tensors="pt")
        for row, hidden in zip(batch, encoder(**inputs).last_hidden_state.numpy(), strict=True):
            states[row] = hidden[: len(rows[row]["input_ids"])]
    return [states[row] for row in range(len(rows))]


def frozen(model: str, case: Case, seed: int) -> dict[str, float]:
    """scikit-learn on standardised mean embeddings or token states, with the penalty chosen on validation.

    A pair is read as one sequence. `two_embeddings` is the test score of its texts' difference and product instead.
    """
    tokenizer = AutoTokenizer.from_pretrained(MODELS[model])
    encoder = AutoModel.from_pretrained(MODELS[model], dtype=torch.float32)
    data = {split: case.rows(split, seed) for split in ("train", *SCORED)}
    prepared = {split: features(case, rows, tokenizer) for split, rows in data.items()}

    def means(rows: list[Any]) -> np.ndarray:
        return np.array([states.mean(0) for states in _hidden_states(encoder, tokenizer, rows)])

    def together(split: str) -> list[np.ndarray]:
        rows = prepared[split]
        if case.kind in ("token_classification", "question_answering"):
            return _hidden_states(encoder, tokenizer, rows)
        if case.kind == "multiple_choice":
            names = [name for name in rows[0] if name != "labels"]
            choices = [{name: row[name][choice] for name in names} for row in rows for choice in range(2)]
            return list(np.diff(means(choices).reshape(len(rows), 2, -1), axis=1))
        return list(means(rows)[:, None])

    def apart(split: str) -> list[np.ndarray]:
        u, v = (means([tokenizer(text) for text in data[split][column]]) for column in (case.text, case.text_pair))
        u, v = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (u, v))
        return list(np.hstack([np.abs(u - v), u * v])[:, None])

    def best(view: Callable[[str], list[np.ndarray]]) -> dict[str, float]:
        states, results = {split: view(split) for split in data}, []
        for penalty in (1, 10, 100, 1000, 10000):
            predict = _linear_model(case, states["train"], prepared["train"], penalty)
            results.append(scores(case, {split: [predict(row) for row in states[split]] for split in SCORED}, prepared))
        return max(results, key=lambda result: result["validation"])

    return best(together) | ({"two_embeddings": best(apart)["test"]} if case.text_pair == "text_pair" else {})


def _linear_model(
    case: Case, states: list[np.ndarray], rows: list[dict[str, Any]], penalty: float
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from one row's [units, width] to its logits."""
    x = np.concatenate(states)
    scaler = StandardScaler().fit(x)
    fitted: Any = LogisticRegression(alpha=penalty, max_iter=200)
    if case.kind == "question_answering":
        ends = ("start_positions", "end_positions")
        y = np.concatenate([np.arange(len(row["input_ids"]))[:, None] == [row[end] for end in ends] for row in rows])
    elif case.kind == "token_classification":
        y = np.concatenate([row["labels"] for row in rows])
        x, y = x[y >= 0][:_MOST_TOKENS], y[y >= 0][:_MOST_TOKENS]
    else:
        y = np.array([row["labels"] for row in rows])
    if case.kind == "regression":
        fitted = Ridge(10 * penalty)
    with warnings.catch_warnings(action="ignore"):  # of unfinished fits and labels without rows
        fitted = (OneVsRestClassifier(fitted) if y.ndim > 1 else fitted).fit(scaler.transform(x), y)
    if y.ndim > 1:
        parts = [(getattr(e, "coef_", 0 * x[:1])[0], getattr(e, "intercept_", [-30])[0]) for e in fitted.estimators_]
        weight, bias = map(np.array, zip(*parts, strict=True))
    elif case.kind == "regression":
        weight, bias = fitted.coef_[None], fitted.intercept_
    else:
        weight, bias = np.zeros((len(case.classes()), x.shape[1])), np.full(len(case.classes()), -1e9)
        bias[fitted.classes_] = 0
        free = fitted.classes_[-len(fitted.coef_) :]  # of two classes, scikit-learn fits only the second
        weight[free], bias[free] = fitted.coef_, fitted.intercept_
    return lambda units: (units - scaler.mean_) / scaler.scale_ @ weight.T + bias


def setfit(model: str, case: Case, seed: int) -> dict[str, float]:
    """With its defaults, and 20 pairs a row."""
    start = time.process_time()
    network = SetFitModel.from_pretrained(MODELS[model], device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        args = SetFitArguments(folder, num_iterations=20, seed=seed, **quiet)
        SetFitTrainer(network, args, case.rows("train", seed)).train()
    seconds = time.process_time() - start
    found = {
        split: case.score(list(network.predict(case.rows(split)[:]["text"])), case.rows(split)) for split in SCORED
    }
    return found | {"seconds": seconds}
