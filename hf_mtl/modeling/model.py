"""A shared backbone with one head for each task."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import hub, kernels
from ..data.packing import Pack
from ..data.rows import Rows, positions
from ..errors import unknown
from ..reporting.card import Record, write_stock_card, write_whole_card
from ..tasks import Task, TaskKind
from . import sharing, storage
from .attention import PACKED_ATTENTION, Buckets
from .families import family, first_position
from .heads import Head

# Told, before layers run, the row of the pack that each of their inputs belongs to.
Mark = Callable[[np.ndarray], None]


class Answer(NamedTuple):
    """One task's output for one part of a pack. A tuple, so that FSDP finds its tensors."""

    part: int
    task: str
    logits: Tensor  # [units, outputs]
    unit_rows: np.ndarray  # [units] rows of the pack


class MultiTaskModel(nn.Module):
    """`heads[i]` serves `tasks[i]`: heads are kept by position, so that any task name is safe."""

    def __init__(
        self,
        backbone: PreTrainedModel,
        tasks: Sequence[Task],
        tokenizer: PreTrainedTokenizerBase | None = None,
        heads: Sequence[Head] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.tasks = list(tasks)
        self.tokenizer = tokenizer
        self.record = Record()
        self.heads = nn.ModuleList(heads or [Head.new(task, backbone) for task in tasks])
        self._packing = self._prunes = False
        self._wanted: tuple[np.ndarray, Tensor, Mark] | None = None

    @classmethod
    def from_pretrained(
        cls, source: str | PathLike[str], *, kinds: Sequence[TaskKind] = (), **hub_options: Any
    ) -> "MultiTaskModel":
        """Reload a saved run or checkpoint. `kinds` supplies the task kinds that are not built in.

        `source` is a folder, or a Hub id with `revision`, `token`, `cache_dir` or `local_files_only`.
        """
        folder = hub.local_folder(source, **hub_options)
        backbone, tasks, tokenizer = storage.read(Path(folder), kinds)
        model = cls(backbone, tasks, tokenizer)
        storage.read_heads(Path(folder), model.heads)
        model.record = Record.read(folder)
        for task in model.tasks if hub.is_remote(source) else ():
            task.metric = None  # it may name an `evaluate` script, which is code
        return model.eval()

    def save_pretrained(self, folder: str | PathLike[str], state_dict: Mapping[str, Tensor] | None = None) -> None:
        storage.write(Path(folder), self.backbone, state_dict or self.state_dict(), self.tasks, self.tokenizer)
        write_whole_card(Path(folder), self.record, self.tasks)

    def export(self, folder: str | PathLike[str], tasks: Sequence[str] | None = None) -> dict[str, Path]:
        """Write a stock transformers checkpoint for each task, into `folder/<task>/`."""
        chosen = [(self.task(name), self.head(name)) for name in tasks or [task.name for task in self.tasks]]
        folders = storage.export(Path(folder), self.backbone, chosen, self.tokenizer)
        for name, exported in folders.items():
            write_stock_card(exported, self.record, self.task(name))
        return folders

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the model and its card. The options are `token`, `private`, `revision` and `commit_message`."""
        return sharing.push_whole(self, repo_id, **options)

    def push_exports(self, prefix: str, tasks: Sequence[str] | None = None, **options: Any) -> dict[str, Any]:
        """Upload each task's export to the repository `<prefix>-<task>`, with `push_to_hub`'s options."""
        return sharing.push_exports(self, prefix, tasks, **options)

    def set_task(self, task: Task) -> None:
        """Add a task with a new head, or replace the settings of the task of that name."""
        if any(known.name == task.name for known in self.tasks):
            self.tasks[self._position(task.name)] = task
        else:
            self.heads.append(Head.new(task, self.backbone))
            self.tasks.append(task)

    def trainable(self) -> tuple[list[Tensor], list[Tensor]]:
        """The trainable parameters that tasks share, and those of the heads."""
        shared, heads = ([p for p in part.parameters() if p.requires_grad] for part in (self.backbone, self.heads))
        return list(shared), list(heads)

    def task(self, name: str) -> Task:
        return self.tasks[self._position(name)]

    def head(self, name: str) -> Head:
        return self.heads[self._position(name)]  # type: ignore[return-value]

    def _position(self, name: str) -> int:
        names = [task.name for task in self.tasks]
        if name not in names:
            raise unknown("task", name, names)
        return names.index(name)

    # What `Trainer` and its callbacks ask of a model.

    @property
    def config(self) -> Any:
        return self.backbone.config

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.backbone.gradient_checkpointing_enable(*args, **kwargs)

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.backbone.activation_checkpointing_enable(*args, **kwargs)

    @property
    def can_pack(self) -> bool:
        return family(self.backbone) is not None

    @contextmanager
    def packing(self, *, prune: bool = True) -> Iterator[None]:
        """Inside, `forward` reads a pack in one pass. Stay inside through backward, which may recompute layers.

        With `prune`, the last layer finishes only the tokens that a head reads.
        """
        covered = family(self.backbone)
        assert covered is not None
        config = self.backbone.config
        with ExitStack() as undo:
            undo.enter_context(kernels.replaced_forwards(kernels.faster_forwards(self.backbone)))
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            undo.callback(vars(self).update, _packing=False, _wanted=None)
            config._attn_implementation, self._packing = PACKED_ATTENTION, True
            self._prunes = prune and covered.tail is not None
            if self._prunes and covered.tail:
                tail = self.backbone.get_submodule(covered.tail.format(last=config.num_hidden_layers - 1))
                undo.callback(tail.register_forward_pre_hook(self._keep_wanted_tokens).remove)
            yield

    def forward(self, pack: Pack, mark: Mark = lambda rows: None) -> list[Answer]:
        """Answer each part's tasks: from one packed pass inside `packing()`, otherwise from a padded pass each."""
        requests = [(number, name) for number, part in enumerate(pack.parts) for name in part.tasks]
        if self._packing:
            reads = [
                self._read_tokens(pack.parts[number].rows, name) + pack.first_tokens[number]
                for number, name in requests
            ]
            hidden, places = self._encode(pack, np.concatenate(reads), mark)
        answers = []
        for request, (number, name) in enumerate(requests):
            rows, head, per_word = pack.parts[number].rows, self.head(name), self.task(name).spec.per_word
            unit_rows = pack.first_rows[number] + np.repeat(np.arange(len(rows)), rows.unit_counts(per_word))
            if self._packing:
                features = hidden.index_select(0, self._tensor(places[reads[request]]))
                if head.pools_by_mean and not per_word:
                    features = self._means(features, rows.lengths[rows.first_sequences])
                mark(unit_rows)
                logits = head(features)
            else:
                logits = self._answer_padded(head, rows, per_word)
            answers.append(Answer(number, name, logits.float(), unit_rows))
        return answers

    def _read_tokens(self, rows: Rows, name: str) -> np.ndarray:
        if self.task(name).spec.per_word:
            return rows.word_tokens
        if self.head(name).pools_by_mean:
            lengths = rows.lengths[rows.first_sequences]
            return np.repeat(rows.first_tokens, lengths) + positions(lengths)
        return rows.first_tokens

    def _means(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        owners = self._tensor(np.repeat(np.arange(len(lengths)), lengths))
        sums = states.new_zeros(len(lengths), states.shape[1]).index_add(0, owners, states)
        return sums / self._tensor(lengths)[:, None]

    def _encode(self, pack: Pack, read: np.ndarray, mark: Mark) -> tuple[Tensor, np.ndarray]:
        """The backbone's output at the tokens that are read, at least, and each token's place in it."""
        inputs = {"input_ids": pack.input_ids, "position_ids": pack.position_ids + first_position(self.backbone)}
        if pack.token_type_ids is not None and self._takes_token_types:
            inputs["token_type_ids"] = pack.token_type_ids
        wanted = np.unique(read) if len(read) else np.zeros(1, dtype=np.int64)
        if len(wanted) > kernels.TOKEN_BLOCK:  # repeats of the last token, which nothing reads, keep to the block size
            wanted = np.pad(wanted, (0, -len(wanted) % kernels.TOKEN_BLOCK), mode="edge")
        places = np.arange(len(pack.input_ids))
        self._wanted = None
        if len(wanted) < len(places) and self._prunes:
            self._wanted = pack.token_rows[wanted], self._tensor(wanted), mark
            places = np.searchsorted(wanted, places)
        mark(pack.token_rows)
        tensors = {name: self._tensor(values)[None] for name, values in inputs.items()}
        return self.backbone(**tensors, buckets=Buckets(pack.lengths, self.device))[0][0], places

    def _keep_wanted_tokens(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self._wanted is None:
            return None
        rows, tokens, mark = self._wanted
        mark(rows)
        return tuple(states.index_select(1, tokens) for states in inputs)

    def _answer_padded(self, head: Head, rows: Rows, per_word: bool) -> Tensor:
        real = np.arange(rows.lengths.max()) < rows.lengths[:, None]
        inputs = {
            "input_ids": np.full(real.shape, self.config.pad_token_id or 0),
            "attention_mask": real.astype(np.int64),
        }
        inputs["input_ids"][real] = rows.input_ids
        if len(rows.token_type_ids) and self._takes_token_types:
            inputs["token_type_ids"] = np.zeros(real.shape, dtype=np.int64)
            inputs["token_type_ids"][real] = rows.token_type_ids
        logits = head(**{name: self._tensor(values) for name, values in inputs.items()})
        if per_word:
            return logits.flatten(0, 1)[self._tensor(np.flatnonzero(real)[rows.word_tokens])]
        return logits[self._tensor(rows.first_sequences)]

    @property
    def _takes_token_types(self) -> bool:
        return "token_type_ids" in inspect.signature(type(self.backbone).forward).parameters

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)
