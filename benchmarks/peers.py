"""How one would train the same tasks without hf_mtl. Nothing here imports it.

Every peer is a `Trainer` with SDPA attention, on rows that are tokenised beforehand and padded batch by batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchjd import autojac
from torchjd.aggregation import DualProj
from transformers import AutoModel, AutoTokenizer, Trainer, TrainingArguments

from .device import DEVICE
from .workload import Workload

Tokens = dict[str, Tensor]


class SharedEncoder(nn.Module):
    """An encoder with one head for each task, as in `BertForSequenceClassification`."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(workload.model, attn_implementation="sdpa", dtype=torch.float32)
        self.bf16 = workload.bf16
        config = self.backbone.config
        self.dropout = nn.Dropout(getattr(config, "hidden_dropout_prob", 0.0))
        outputs = [len(task.labels) if task.labels else 1 for task in workload.tasks]
        self.heads = nn.ModuleList(nn.Linear(config.hidden_size, count) for count in outputs)

    def encode(self, tokens: Tokens) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.bf16):  # `Trainer` does this for `forward` alone
            output = self.backbone(**tokens)
        return output.get("pooler_output", output.last_hidden_state[:, 0]).float()

    def loss(self, task: int, features: Tensor, labels: Tensor) -> Tensor:
        logits = self.heads[task](self.dropout(features))
        if labels.is_floating_point():
            return functional.mse_loss(logits[:, 0], labels)
        return functional.cross_entropy(logits, labels)

    def losses(self, features: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
        each = torch.cat(list(features)).chunk(len(self.heads))
        return [self.loss(task, each[task], labels) for task, labels in enumerate(targets)]

    def task_loss(self, task: int, batches: list[Tokens], targets: list[Tensor]) -> Tensor:
        return self.loss(task, self.encode(batches[task]), targets[task])

    def forward(self, batches: list[Tokens], targets: list[Tensor]) -> dict[str, Tensor]:
        return {"loss": torch.stack(self.losses([self.encode(tokens) for tokens in batches], targets)).sum()}


def _tokenised(workload: Workload, tokenizer: Any) -> list[tuple[tuple[Tokens, Any], ...]]:
    """Item i holds row i of every task, with its target."""
    tasks = []
    for task in workload.tasks:
        cells = task.rows.to_dict()
        encoded = tokenizer(cells["text"], cells.get("text_pair"), truncation=True, max_length=workload.max_length)
        rows = [{name: torch.tensor(ids[row]) for name, ids in encoded.items()} for row in range(len(task.rows))]
        targets = map(task.labels.index, cells["label"]) if task.labels else cells["label"]
        tasks.append(zip(rows, targets, strict=True))
    return list(zip(*tasks, strict=True))


def _collate(items: list[Any], *, pad_id: int, concatenated: bool) -> dict[str, Any]:
    def padded(rows: Sequence[Tokens]) -> Tokens:
        fill = {name: pad_id if name == "input_ids" else 0 for name in rows[0]}
        return {name: pad_sequence([row[name] for row in rows], True, value) for name, value in fill.items()}

    tasks = list(zip(*items, strict=True))
    groups = [[row for row, _ in task] for task in tasks]
    if concatenated:
        groups = [[row for group in groups for row in group]]
    targets = [torch.tensor([target for _, target in task]) for task in tasks]
    return {"batches": [padded(group) for group in groups], "targets": targets}


class Stock(Trainer):
    """The summed losses, from one padded pass for each task or from one `concatenated` batch."""

    def __init__(self, workload: Workload, arguments: dict[str, Any], *, concatenated: bool = False) -> None:
        tokenizer = AutoTokenizer.from_pretrained(workload.model)
        super().__init__(
            SharedEncoder(workload),
            TrainingArguments(**arguments, remove_unused_columns=False),
            partial(_collate, pad_id=tokenizer.pad_token_id, concatenated=concatenated),
            _tokenised(workload, tokenizer),
        )
        self.shared = list(self.model.backbone.parameters())


class Looping(Trainer):
    """Exact projection from one forward and backward pass for each task, into flat buffers that are made once.

    It goes before a trainer that sets `shared`, and whose model has `task_loss`.
    """

    shared: list[Tensor]

    def __init__(self, workload: Workload, arguments: dict[str, Any]) -> None:
        super().__init__(workload, arguments)
        self.sizes = [parameter.numel() for parameter in self.shared]
        self.gradients = torch.empty(len(workload.tasks), sum(self.sizes), device=DEVICE)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        total, inputs = torch.zeros((), device=DEVICE), self._prepare_inputs(inputs)
        for task, gradient in enumerate(self.gradients):
            self._point_gradients_at(gradient.zero_())
            loss = model.task_loss(task, **inputs)
            loss.backward()
            total += loss.detach()
        primary, auxiliaries = self.gradients[0], self.gradients[1:]
        multiples = projection_multiples((self.gradients @ self.gradients.T).cpu().double().numpy())
        self._point_gradients_at(primary.addmv_(auxiliaries.T, torch.from_numpy(multiples).to(primary)))
        return total

    def _point_gradients_at(self, flat: Tensor) -> None:
        for parameter, piece in zip(self.shared, flat.split(self.sizes), strict=True):
            parameter.grad = piece.view_as(parameter)


class Loop(Looping, Stock):
    """The careful loop over a shared encoder."""


def projection_multiples(gram: np.ndarray) -> np.ndarray:
    """The z ≥ 0 that minimises |g₀ + Σ zₖ·gₖ|, from any vectors with the gradients' inner products."""
    values, vectors = np.linalg.eigh(gram)
    columns = np.sqrt(values.clip(min=0))[:, None] * vectors.T
    return nnls(columns[:, 1:], -columns[:, 0])[0]


class TorchJD(Stock):
    """`DualProj` with all preference on the first task, which is projection apart from a small regulariser.

    `autojac.backward` does the same work as `mtl_backward` at the same speed. `autogram`, and concatenating the
    Jacobians before aggregating them, are slower.
    """

    def __init__(
        self, workload: Workload, arguments: dict[str, Any], *, chunk_size: int | None = 1, concatenated: bool = False
    ) -> None:
        super().__init__(workload, arguments, concatenated=concatenated)
        self.model.backbone.use_kernels = False  # on a GPU, the Hub's need not survive several backward passes
        self.aggregator = DualProj(pref_vector=torch.eye(len(workload.tasks), device=DEVICE)[0])
        self.chunk_size = chunk_size

    def training_step(self, model: SharedEncoder, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        inputs = self._prepare_inputs(inputs)
        features = [model.encode(tokens) for tokens in inputs["batches"]]
        losses = model.losses(features, inputs["targets"])
        heads = [list(head.parameters()) for head in model.heads]
        autojac.mtl_backward(
            losses, features, tasks_params=heads, shared_params=self.shared, parallel_chunk_size=self.chunk_size
        )
        autojac.jac_to_grad(self.shared, self.aggregator, optimize_gramian_computation=True)
        return torch.stack(losses).detach().sum()


def _compiled(peer: Callable[..., Trainer], workload: Workload, arguments: dict[str, Any]) -> Trainer:
    """With symbolic shapes, so that a batch of another length needs no new graph."""
    trainer = peer(workload, arguments)
    trainer.model.backbone.compile(dynamic=True)
    return trainer


# A setting follows the slash. Without one, it is the fastest for all-MiniLM-L6-v2 on mixed lengths.
PEERS: dict[str, Callable[[Workload, dict[str, Any]], Trainer]] = {
    "torchjd": TorchJD,
    "torchjd/vmap": partial(TorchJD, chunk_size=None),
    "torchjd/concatenated": partial(TorchJD, concatenated=True),
    "loop": Loop,
    "loop/compiled": partial(_compiled, Loop),
    "stock": Stock,
    "stock/compiled": partial(_compiled, Stock),
    "stock/concatenated": partial(Stock, concatenated=True),
    "stock/concatenated/compiled": partial(_compiled, partial(Stock, concatenated=True)),
}
