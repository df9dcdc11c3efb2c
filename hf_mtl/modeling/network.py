"""A shared backbone with one head for each task."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import kernels
from ..batching.packing import PackedBatch, SetRowIds, extended
from ..batching.rows import Rows, positions, starts
from ..errors import UserError, unknown
from ..gradients.parameters import ParameterTable
from ..gradients.shards import is_sharded
from ..gradients.static import StaticEngine
from ..kernels import to_device
from ..reporting.card import Record
from ..tasks import Task
from ..tasks.base import ABSENT
from .chunks import chunk_size, chunked_losses
from .families import family
from .heads import Head, refusing
from .mean_pooling import MeanPoolingHead
from .packed import HeadTokens, PackedPass
from .padded import Padding, padded_outputs
from .transfer import Bottleneck, align, new_alignment

# From a part, its language-model task, some of its units and their logits, to their losses. Filler may follow the last.
TokenLosses = Callable[[int, Task, slice, Tensor], Tensor]


class HeadOutput(NamedTuple):
    """One task's output for one part of a packed batch. A tuple, so that FSDP finds its tensors."""

    part: int
    task: str
    logits: Tensor  # [units, outputs], or [units] where `TokenLosses` have taken their place
    unit_rows: Tensor  # [units] rows of the packed batch


class MultiTaskNetwork(nn.Module):
    """`heads[i]` serves `tasks[i]`: heads are kept by position, so that any task name is safe.

    Language-model tasks all have the same head, which counts as shared weights.
    """

    def __init__(
        self,
        backbone: PreTrainedModel,
        tasks: Sequence[Task],
        tokenizer: PreTrainedTokenizerBase | None = None,
        heads: Sequence[Head] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.record = Record()
        self.tasks: list[Task] = []
        self.heads = nn.ModuleList()
        self.bottleneck: Bottleneck | None = None
        self._packed_pass: PackedPass | None = None
        self.probed: dict[Any, Any] = {}  # what the probes have found, each when it was first needed
        for position, task in enumerate(tasks):
            self.set_task(task, heads[position] if heads else None)

    # Tasks and heads

    def set_task(self, task: Task, head: Head | None = None) -> None:
        """Add a resolved task, by default with a new head, or replace the settings of the task of that name."""
        if any(known.name == task.name for known in self.tasks):
            self.tasks[self._position(task.name)] = task
        else:
            shared = self.language_head(task) if task.spec.language_model else None
            self.heads.append(shared or head or self.new_head(task))
            self.tasks.append(task)
        self.probed.clear()
        if task.covariance_alignment and self.head(task.name).alignment is None:
            self._require_plain_heads("covariance_alignment", [task])
            self.head(task.name).alignment = new_alignment(self.backbone)
        if self.bottleneck is not None:
            self.set_bottleneck(self.bottleneck.down.out_features)

    def new_head(self, task: Task) -> Head:
        with refusing(task, self.config, "making its head"):
            return MeanPoolingHead(task, self.backbone) if task.pooling == "mean" else Head.new(task, self.backbone)

    def reset_head(self, task: Task) -> None:
        """Give the task a new head, for the pooling that it has now."""
        self.heads[self._position(task.name)] = self.new_head(task)
        self.set_task(task)

    def drop_task(self, name: str) -> None:
        """Remove a task and its head. The others answer as before."""
        position = self._position(name)
        if len(self.tasks) == 1:
            raise UserError(f"{name!r} is the model's only task. Add another before dropping it.")
        del self.tasks[position], self.heads[position]

    def set_bottleneck(self, width: int) -> None:
        """Let all heads read the backbone's output through this many shared directions."""
        self._require_plain_heads("bottleneck", self.tasks)
        if any(task.pooling == "mean" for task in self.tasks):
            raise UserError("A bottleneck could not be folded into the export of mean pooling. Set pooling to 'stock'.")
        if not 0 < width <= self.config.hidden_size:
            raise UserError(f"Set bottleneck between 1 and the model's width, {self.config.hidden_size}, not {width}.")
        self.bottleneck = self.bottleneck or Bottleneck(self.backbone, width)
        if self.bottleneck.down.out_features != width:
            raise UserError(
                f"The model has a bottleneck of {self.bottleneck.down.out_features}. Leave the setting out."
            )
        for proxy in (proxy for task in self.tasks for proxy in self.head(task.name).proxies):
            proxy.narrow = self.bottleneck.forward

    def _require_plain_heads(self, what: str, tasks: Sequence[Task]) -> None:
        if (
            not family(self.backbone)
            or self.config.is_encoder_decoder
            or any(task.spec.language_model for task in tasks)
        ):
            raise UserError(
                f"{what} could not be folded into this model's exports. It needs an encoder or decoder on the one-pass "
                "path, and tasks without a language-model head. Leave it out."
            )

    def language_head(self, task: Task) -> Head | None:
        """The head that a language-model task would share."""
        return next(
            (self.head(other.name) for other in self.tasks if other.spec.auto_model is task.spec.auto_model), None
        )

    @property
    def language_models(self) -> list[PreTrainedModel]:
        """The stock models in the language-model heads."""
        return list(dict.fromkeys(self.head(task.name).stock for task in self.tasks if task.spec.language_model))

    def parameter_table(self) -> ParameterTable:
        """The backbone, the bottleneck and language-model heads are shared. Any other head is its task's."""
        parts = [
            self.backbone,
            self.bottleneck,
            *(self.head(task.name) for task in self.tasks if task.spec.language_model),
        ]
        shared = dict.fromkeys(p for part in parts if part is not None for p in part.parameters() if p.requires_grad)
        by_task = {
            task.name: [p for p in self.head(task.name).parameters() if p.requires_grad and p not in shared]
            for task in self.tasks
        }
        return ParameterTable(list(shared), by_task)

    def task(self, name: str) -> Task:
        return self.tasks[self._position(name)]

    def head(self, name: str) -> Head:
        return self.heads[self._position(name)]  # type: ignore[return-value]

    def _position(self, name: str) -> int:
        names = [task.name for task in self.tasks]
        if name not in names:
            raise unknown("task", name, names)
        return names.index(name)

    # What `Trainer` and its callbacks ask of a model

    @property
    def config(self) -> Any:
        return self.backbone.config

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        try:
            self.backbone.activation_checkpointing_enable(*args, **kwargs)
        except ValueError as error:
            raise UserError(f"{error} Turn activation_checkpointing off.") from error

    # Running

    @property
    def is_sharded(self) -> bool:
        """Then only a pass through the whole model gathers its weights."""
        return isinstance(self, FSDPModule) or any(map(is_sharded, self.parameters()))

    @property
    def is_packing(self) -> bool:
        return self._packed_pass is not None

    def padding(self, task: Task) -> Padding:
        """A way, short of packing, to batch the task's rows without changing their answers."""
        return Padding.ALONE

    @contextmanager
    def packing(self, *, prune: bool = True, static: StaticEngine | None = None) -> Iterator[None]:
        """Inside, `forward` reads a batch in one pass. Stay inside through backward, which may recompute layers."""
        covered = family(self.backbone)
        assert covered is not None
        self._packed_pass = PackedPass(self.backbone, covered, prune=prune, static=static)
        # A compiled pass has torch's own dropout, and the passes that repeat it must draw the same.
        forwards = kernels.faster_forwards(self, with_dropout=static is None)
        try:
            with kernels.replaced_forwards(forwards), self._packed_pass.installed():
                yield
        finally:
            self._packed_pass = None

    def forward(
        self,
        packed: PackedBatch,
        set_row_ids: SetRowIds = lambda row_ids: None,
        padding: Padding | None = None,
        token_losses: TokenLosses | None = None,
    ) -> list[HeadOutput]:
        """Answer each part's tasks: from one packed pass inside `packing()`, otherwise from padded passes.

        With `token_losses`, language models answer with those. A packed pass then never holds many logits at once.
        """
        requests = [(number, self.task(name)) for number, part in enumerate(packed.parts) for name in part.tasks]
        if self._packed_pass is None:
            outputs = [self._padded(packed.parts[number].rows, task, padding).float() for number, task in requests]
            for place, (number, task) in enumerate(requests):
                if token_losses and task.spec.language_model:
                    outputs[place] = token_losses(number, task, slice(0, len(outputs[place])), outputs[place])
        else:
            outputs = self._from_one_pass(self._packed_pass, packed, requests, set_row_ids, token_losses)
        answers = []
        for (number, task), output in zip(requests, outputs, strict=True):
            rows = packed.parts[number].rows
            unit_rows = torch.from_numpy(np.repeat(packed.rows(number), rows.unit_counts(task.spec.per_word)))
            values = self._by_unit(output.float(), rows, task)
            if isinstance(self, FSDPModule) and self.is_packing:  # it warns of an output that is a view
                values = values.clone()
            answers.append(HeadOutput(number, task.name, values, unit_rows))
        return answers

    def _padded(self, rows: Rows, task: Task, padding: Padding | None) -> Tensor:
        head, padding = self.head(task.name), padding or self.padding(task)
        with ExitStack() as hooks:
            if padding is Padding.ALONE:  # then nothing but the stock model can be at fault
                hooks.enter_context(refusing(task, self.config, f"reading a text of {rows.lengths.min()} tokens"))
            if (alignment := head.alignment) is not None:
                hooks.enter_context(self.get_input_embeddings().register_forward_hook(lambda m, i, out: alignment(out)))
            return padded_outputs(head, self.backbone, rows, task, padding)

    def _from_one_pass(
        self,
        packed_pass: PackedPass,
        packed: PackedBatch,
        requests: list[tuple[int, Task]],
        set_row_ids: SetRowIds,
        token_losses: TokenLosses | None,
    ) -> list[Tensor]:
        reads = [
            HeadTokens(number, task, self.read_tokens(packed.parts[number].rows, task)) for number, task in requests
        ]
        alignments = [self.head(part.tasks[0]).alignment for part in packed.parts]  # an aligned task has its own part
        with ExitStack() as hooks:
            if any(alignments):
                embeddings = self.get_input_embeddings()
                hooks.enter_context(
                    embeddings.register_forward_hook(lambda m, i, out: align(out, packed, alignments, set_row_ids))
                )
            found = packed_pass.features(packed, reads, set_row_ids, keep_shape=any(alignments))
        chunk = self.logits_chunk(packed)
        outputs = []
        for (number, task, tokens), features in zip(reads, found, strict=True):
            rows, head = packed.parts[number].rows, self.head(task.name)
            if head.pools_by_mean and task.spec.reads in ("rows", "sequences"):
                lengths = rows.lengths[self._read_sequences(rows, task)]
                sums = features.new_zeros(len(lengths), features.shape[1])
                sums = sums.index_add(0, self._tensor(np.repeat(np.arange(len(lengths)), lengths)), features)
                features, tokens = sums / self._tensor(lengths)[:, None], tokens[starts(lengths)]
            if task.spec.language_model:
                losses = partial(token_losses, number, task) if token_losses else None
                row_ids = packed.row_ids_at(packed.tokens(number, tokens))
                outputs.append(_language_outputs(head, features, row_ids, set_row_ids, losses, chunk))
            else:
                set_row_ids(packed.row_ids_at(packed.tokens(number, tokens)))
                outputs.append(head(features, choices=task.spec.reads == "sequences"))
        return outputs

    def logits_chunk(self, packed: PackedBatch) -> int | None:
        """For how many tokens at a time the batch's logits are computed, unless all of them are few enough."""
        tasks = ((part, self.task(name)) for part in packed.parts for name in part.tasks)
        tokens = sum(len(part.rows.words) for part, task in tasks if task.spec.language_model)
        return size if tokens and tokens > (size := chunk_size(self.config.vocab_size)) else None

    def read_tokens(self, rows: Rows, task: Task) -> np.ndarray:
        """The tokens whose hidden states the task's head reads."""
        if task.spec.reads in ("words", "tokens"):
            return rows.word_tokens if task.spec.reads == "words" else np.arange(len(rows.input_ids))
        sequences = self._read_sequences(rows, task)
        firsts, lengths = starts(rows.lengths)[sequences], rows.lengths[sequences]
        if self.head(task.name).pools_by_mean:
            return np.repeat(firsts, lengths) + positions(lengths)
        if not getattr(family(self.backbone), "reads_last_token", False):
            return firsts
        real = positions(rows.lengths) * (rows.input_ids != self.config.pad_token_id)
        return firsts + np.maximum.reduceat(real, starts(rows.lengths))[sequences]

    @staticmethod
    def _read_sequences(rows: Rows, task: Task) -> np.ndarray:
        return rows.first_sequences if task.spec.reads == "rows" else np.arange(len(rows.lengths))

    def _by_unit(self, outputs: Tensor, rows: Rows, task: Task) -> Tensor:
        """A row's choices, or a window's tokens, compete in one softmax: lay them side by side."""
        if task.spec.reads in ("rows", "words"):
            return outputs
        by_choice = task.spec.reads == "sequences"
        counts, width = (rows.sequence_counts, len(task.labels or ())) if by_choice else (rows.lengths, task.max_length)
        places = self._tensor(np.flatnonzero(np.arange(width or 0) < counts[:, None]))
        grid = outputs.new_full((len(counts) * (width or 0), outputs.shape[1]), ABSENT).index_copy(0, places, outputs)
        return grid.view(len(counts), -1)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values, self.device)


def _language_outputs(
    head: Head,
    features: Tensor,
    row_ids: Tensor,
    set_row_ids: SetRowIds,
    losses: Callable[[slice, Tensor], Tensor] | None,
    chunk: int | None,
) -> Tensor:
    """The logits, or else their `losses`."""

    def outputs(tokens: slice, features: Tensor) -> Tensor:
        count, spare = len(features), kernels.filler(len(features))  # this product is the largest
        set_row_ids(torch.from_numpy(extended(row_ids[tokens].numpy(), spare)))
        logits = head(nn.functional.pad(features, (0, 0, 0, spare)) if spare else features).float()
        # Cut last: the gradient of a slice of the logits would be another copy of them.
        return (logits if losses is None else losses(tokens, logits))[:count]

    if losses is None or chunk is None or not len(features):
        return outputs(slice(0, len(features)), features)
    kind = features.device.type
    precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else features.dtype
    # An early gradient lacks fp16's loss scale, and would underflow.
    frozen = precision != torch.float16 and not any(parameter.requires_grad for parameter in head.parameters())
    return chunked_losses(outputs, features, chunk, frozen=frozen)
