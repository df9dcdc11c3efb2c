"""A module with named losses, and the methods written out by hand on plain autograd."""

import torch
from scipy.optimize import nnls
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from transformers import DataCollatorWithPadding, TrainingArguments

from hf_mtl import MultiTaskTrainer, Task
from tests import toys

RATE = 0.01


class Heads(nn.Module):
    """`close` couples the rows, and has no head. `wrong` pulls against `mood`, through a head that is a constant."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.encoder = toys.backbone(dropout=dropout)
        self.mood, self.size = nn.Linear(24, 3), nn.Linear(24, 1)

    def gradient_checkpointing_enable(self, **options):
        self.encoder.activation_checkpointing_enable()

    def losses(self, input_ids, attention_mask, mood=None, size=None):
        hidden, losses = self.encoder(input_ids, attention_mask).last_hidden_state[:, 0], {}
        if mood is not None:
            losses["mood"] = cross_entropy(self.mood(hidden), mood)
            losses["wrong"] = cross_entropy(hidden @ self.mood.weight.detach().T, (mood + 1) % 3)
        if size is not None:
            losses["size"] = mse_loss(self.size(hidden)[:, 0], size)
            losses["close"] = (normalize(hidden) @ normalize(hidden).T).logsumexp(1).mean()
        return losses, self.mood(hidden)

    def forward(self, input_ids, attention_mask, mood=None, size=None):
        losses, logits = self.losses(input_ids, attention_mask, mood, size)
        return {"losses": losses, "logits": logits}


def tasks():
    return [Task("mood"), *(Task(name, role="auxiliary") for name in ("wrong", "size", "close"))]


def rows(count=36, seed=0, columns=("mood", "size")):
    tokenizer, made = toys.tokenizer(), []
    for row in toys.sentences(count, seed):
        labels = {"mood": toys.MOODS.index(row["mood"]), "size": row["size"]}
        made.append({**tokenizer(row["text"], return_token_type_ids=False), **{name: labels[name] for name in columns}})
    return made


def two_datasets():
    return {"mood": rows(36, 0, ["mood"]), "size": rows(24, 1, ["size"])}


def collator():
    return DataCollatorWithPadding(toys.tokenizer())


def arguments(folder, cls=TrainingArguments, **settings):
    """Plain gradient descent on the rows in their order."""
    descent = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    descent |= {"max_steps": 3, "per_device_train_batch_size": 6, "train_sampling_strategy": "sequential"}
    quiet = {"disable_tqdm": True, "save_strategy": "no", "use_cpu": True, "logging_steps": 1}
    return cls(str(folder), **descent | quiet | {"dataloader_pin_memory": False} | settings)


def projection(gradients, state):
    """The first task is the primary one. Each gradient is a list of tensors."""
    flat = torch.stack([torch.cat([piece.flatten() for piece in gradient]) for gradient in gradients]).double()
    multiples, _ = nnls(flat[1:].T.numpy(), -flat[0].numpy())
    state["conflicts"] = state.get("conflicts", 0) + int(multiples.any())
    return [
        sum(c * piece for c, piece in zip([1, *multiples], pieces, strict=True))
        for pieces in zip(*gradients, strict=True)
    ]


def metabalance(gradients, state, relax=0.7, beta=0.9):
    norms = torch.tensor([[piece.norm() for piece in gradient] for gradient in gradients])
    state["norms"] = means = beta * state.get("norms", 0) + (1 - beta) * norms
    factors = (relax * means[0] / means + 1 - relax).nan_to_num(1.0, 1.0)
    return [
        sum(c * piece for c, piece in zip(column, pieces, strict=True))
        for column, *pieces in zip(factors.T, *gradients, strict=True)
    ]


def by_hand(model, shared, step_losses, method, steps=3):
    """`step_losses(step)` gives each task's loss over the whole step. Other parameters descend on their sum."""
    state, shared = {}, list(shared)
    own = [parameter for parameter in model.parameters() if not any(parameter is one for one in shared)]
    for step in range(steps):
        found = [
            torch.autograd.grad(loss, shared + own, retain_graph=True, materialize_grads=True)
            for loss in step_losses(step)
        ]
        update = {"projection": projection, "metabalance": metabalance}[method](
            [g[: len(shared)] for g in found], state
        )
        update += [sum(pieces) for pieces in zip(*(gradient[len(shared) :] for gradient in found), strict=True)]
        with torch.no_grad():
            for parameter, gradient in zip(shared + own, update, strict=True):
                parameter -= RATE * gradient
    assert state.get("conflicts", True), "the data must give projection something to do"
    return toys.weights(model)


def beside_reference(folder, method, datasets, **settings):
    """The weights at the start, after the trainer, and after the same steps by hand."""
    model, args, collate = Heads(), arguments(folder, **settings), collator()
    start = toys.weights(model)
    trainer = MultiTaskTrainer(model, args, collate, datasets, tasks=tasks(), gradient_method=method, sampler="all")
    trainer.train()
    twin, size, count = Heads(), args.per_device_train_batch_size, args.gradient_accumulation_steps * args.world_size

    def step_losses(step):
        losses = {task.name: 0 for task in tasks()}
        for data in datasets.values() if isinstance(datasets, dict) else [datasets]:
            for first in range(step * count * size, (step + 1) * count * size, size):
                for name, loss in twin(**collate(data[first % len(data) :][:size]))["losses"].items():
                    losses[name] = losses[name] + loss / count
        return losses.values()

    expected = by_hand(twin, twin.encoder.parameters(), step_losses, method)
    return {"start": start, "weights": toys.weights(model), "expected": expected}, trainer
