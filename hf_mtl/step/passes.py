"""Run a step's micro-batches through the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..data.feed import Batch
from ..data.packing import Mark, Pack
from ..gradients.alignment import agreeing, loss_alignments
from ..gradients.engine import Forward, LoopEngine, OnePassEngine, Term
from ..gradients.shards import is_sharded, reshard
from ..gradients.store import GradientStore
from ..gradients.team import Team
from ..modeling.families import family
from ..modeling.model import Answer, MultiTaskModel
from ..tasks import BLANK

MicroBatches = Sequence[Sequence[Batch]]


@dataclass
class Guide:
    """Only the rows, or else tokens, whose gradient agrees with `direction` are learned from."""

    direction: Mapping[Tensor, Tensor]
    per_row: bool
    tally: Tensor = field(default_factory=lambda: torch.zeros(2))  # this rank's labelled units: kept, and all


@dataclass(frozen=True)
class Route:
    """Where a task's gradient goes, and what its summed loss is multiplied by on the way."""

    slot: int
    multiplier: float
    guide: Guide | None = None


class Passes:
    """Packs batches, computes their losses and backpropagates them. Equal keys give equal dropout."""

    def __init__(
        self,
        model: MultiTaskModel,
        engine: LoopEngine,
        team: Team,
        *,
        seed: int = 0,
        label_smoothing: float = 0.0,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.model = model
        self.engine = engine
        self.team = team
        # The ranks over which a sum over parameters must be totalled.
        self.shards = team if is_sharded(engine.parameters[0]) else Team()
        self.packed = isinstance(engine, OnePassEngine)
        self._splits_by_row = getattr(family(model.backbone), "splits_by_row", False)
        self._seed = seed
        self._label_smoothing = label_smoothing
        self.autocast = autocast

    def new_store(self) -> GradientStore:
        return GradientStore(*self.model.trainable(), self.engine.tables, self.team)

    def units(self, micro_batches: MicroBatches) -> dict[str, float]:
        """Each task's labelled units in the global batch. Tasks without any are left out."""
        units: dict[str, float] = {}
        for batch in (batch for batches in micro_batches for batch in batches):
            for name in batch.tasks:
                task = self.model.task(name)
                weights = task.spec.unit_weights(task, batch.targets(task))
                units[name] = units.get(name, 0.0) + weights.sum().item()
        totals = self.team.total(torch.tensor(list(units.values()))).tolist()
        return {name: total for name, total in zip(units, totals, strict=True) if total > 0}

    def backward(
        self, micro_batches: MicroBatches, routes: Mapping[str, Route], store: GradientStore, key: Sequence[int]
    ) -> dict[str, float]:
        """Add the routed tasks' gradients to the store. Returns their summed losses over the global batch."""
        sums = torch.zeros(len(routes), device=self.model.device)
        with self.session():
            for pack in self.packs(micro_batches, routes, key):
                forward, guide = partial(self.terms, pack, routes, sums), routes[pack.parts[0].tasks[0]].guide
                if guide is None:
                    self.engine.backward(forward, store)
                else:
                    self.masked_backward(pack, forward, store, guide)
        return dict(zip(routes, self.team.total(sums).tolist(), strict=True))

    def masked_backward(self, pack: Pack, forward: Forward, store: GradientStore, guide: Guide) -> Tensor:
        """For a pack of one task. Returns the alignment that decided on each unit."""
        [batch] = pack.parts
        assert isinstance(batch, Batch)
        task = self.model.task(batch.tasks[0])
        weights = task.spec.unit_weights(task, batch.targets(task))
        unit_rows = np.repeat(np.arange(len(batch.rows)), batch.rows.unit_counts(task.spec.per_word))[: len(weights)]
        rows = torch.from_numpy(unit_rows).to(self.model.device)
        if guide.per_row and isinstance(self.engine, OnePassEngine) and self._splits_by_row:
            alignments = self.engine.masked_backward(forward, store, guide.direction)[rows]
        else:
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no forward mode
                [alignments] = loss_alignments(self.model, guide.direction, lambda: [self.answers(pack)[0][1]])
                if guide.per_row:
                    alignments = alignments.new_zeros(len(batch.rows)).index_add_(0, rows, alignments)[rows]
                self._seed_dropout(*self._dropout_key)
                kept = agreeing(alignments)
                self.engine.backward(lambda mark: [replace(t, losses=t.losses * kept) for t in forward(mark)], store)
        guide.tally += torch.stack([weights @ (alignments > 0).to(weights), weights.sum()])
        return alignments

    @torch.no_grad()
    def losses(self, micro_batches: MicroBatches, routes: Mapping[str, Route], key: Sequence[int]) -> dict[str, float]:
        """The same sums as `backward`, without gradients."""
        sums = torch.zeros(len(routes), device=self.model.device)
        with self.session():
            for pack in self.packs(micro_batches, routes, key):
                self.terms(pack, routes, sums, lambda rows: None)
        return dict(zip(routes, self.team.total(sums).tolist(), strict=True))

    @contextmanager
    def session(self) -> Iterator[None]:
        with self.model.packing() if self.packed else nullcontext():
            yield
        reshard(self.model)

    def packs(self, micro_batches: MicroBatches, routes: Mapping[str, Route], key: Sequence[int]) -> Iterator[Pack]:
        """One pack for each forward pass, with the random generator seeded for it."""
        for number, batches in enumerate(micro_batches):
            groups: dict[Any, list[Batch]] = {}
            for batch in batches:
                tasks = tuple(name for name in batch.tasks if name in routes)
                if self.packed and tasks and not any(routes[name].guide for name in tasks):
                    # A batch that needs several backward passes is kept from those that need fewer.
                    groups.setdefault(len({routes[name].slot for name in tasks}), []).append(
                        replace(batch, tasks=tasks)
                    )
                else:
                    groups.update({name: [replace(batch, tasks=(name,))] for name in tasks})
            for turn, group in enumerate(groups.values()):
                self._seed_dropout(*key, self.team.rank, number, turn)
                yield Pack(group)

    def answers(self, pack: Pack, mark: Mark = lambda rows: None) -> list[tuple[Answer, Tensor]]:
        """Each answer with its units' losses."""
        with self.autocast():
            answers = self.model(pack, mark)
        found = []
        for answer in answers:
            batch, task = pack.parts[answer.part], self.model.task(answer.task)
            assert isinstance(batch, Batch)
            targets = batch.targets(task).to(answer.filled_logits.device, non_blocking=True)
            count = len(targets)
            if task.spec.language_model:  # the gradient of a slice would be another copy of the largest tensor
                logits = answer.filled_logits
                targets = functional.pad(targets, (0, len(logits) - count), value=BLANK)
            else:
                logits = answer.logits[:count]
            found.append((answer, task.spec.loss(task, logits, targets, self._label_smoothing)[:count]))
        return found

    def terms(self, pack: Pack, routes: Mapping[str, Route], sums: Tensor, mark: Mark) -> list[Term]:
        """The pack's weighted losses. Their plain sums are added to `sums`, in the order of `routes`."""
        terms = []
        for answer, losses in self.answers(pack, mark):
            route = routes[answer.task]
            sums[list(routes).index(answer.task)] += losses.detach().sum()
            terms.append(
                Term(route.slot, pack.rows(answer.part), losses * route.multiplier, answer.unit_rows[: len(losses)])
            )
        return terms

    def _seed_dropout(self, *key: int) -> None:
        self._dropout_key = key
        seed = int(np.random.SeedSequence([self._seed, *key]).generate_state(1, np.uint64)[0])
        if self.model.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # `torch.manual_seed` also queues work for absent accelerators
        else:
            torch.manual_seed(seed)
