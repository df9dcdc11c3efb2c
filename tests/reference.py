"""The slow, obvious way: stock models on padded batches, one pass for each task."""

import torch
from torch.nn.utils.rnn import pad_sequence


def stock_batch(task, dataset, tokenizer):
    """The whole dataset as a stock script would encode it."""
    cells = list(dataset[task.label])
    index = {label: number for number, label in enumerate(task.labels or ())}
    texts = [list(dataset[column]) for column in (task.text, task.text_pair) if column]
    batch = tokenizer(*texts, is_split_into_words=task.spec.per_word, padding=True, return_tensors="pt")
    if task.spec.per_word:
        aligned = []
        for row, tags in enumerate(cells):
            ids = batch.word_ids(row)
            firsts = [word is not None and word != earlier for word, earlier in zip(ids, [None, *ids], strict=False)]
            aligned.append(
                torch.tensor([index[tags[w]] if first else -100 for w, first in zip(ids, firsts, strict=True)])
            )
        labels = pad_sequence(aligned, batch_first=True, padding_value=-100)
    elif task.spec.name == "classification":
        labels = torch.tensor([index[cell] for cell in cells])
    elif task.spec.name == "multi_label":
        labels = torch.tensor([[float(label in cell) for label in task.labels] for cell in cells])
    else:
        labels = torch.tensor(cells)
    return {**batch, "labels": labels}


def stock_models(model, folder):
    """Each task's export, loaded by transformers."""
    paths = model.export(folder)
    return {task.name: task.spec.auto_model.from_pretrained(paths[task.name]) for task in model.tasks}


def task_gradients(model, datasets, folder):
    """Each task's loss, and its gradient by our model's parameters."""
    losses, gradients = {}, {}
    for name, stock in stock_models(model, folder).items():
        batch = stock_batch(model.task(name), datasets[name], model.tokenizer)
        if model.config.model_type in ("distilbert", "modernbert", "t5"):
            batch.pop("token_type_ids", None)
        loss = stock(**batch).loss
        loss.backward()
        ours = {f"{stock.base_model_prefix}.{key}": value for key, value in model.backbone.named_parameters()}
        ours |= dict(model.head(name).stock.named_parameters())
        losses[name] = loss.item()
        gradients[name] = {ours[key]: p.grad for key, p in stock.named_parameters() if p.grad is not None}
    return losses, gradients


def flat(gradient, parameters):
    return torch.cat([gradient.get(p, torch.zeros_like(p)).flatten() for p in parameters])
