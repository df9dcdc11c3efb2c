"""Several gradients of one model, side by side."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from .parameters import ParameterTable
from .process_group import ProcessGroup
from .shards import from_local, full_tensor, is_sharded, local

_CHUNK = 8192
_ALIGNMENT = 64  # elements. Fast kernels want each slot to start at a round address.


def _gram(block: Tensor) -> Tensor:
    """In chunks, since one product with so few rows would keep a single core busy, and round worse."""
    if len(block) == 1 and block.is_cuda:
        return torch.linalg.vector_norm(block).square().view(1, 1)
    end = block.shape[1] - block.shape[1] % _CHUNK
    rest = block[:, end:] @ block[:, end:].T
    if not end:
        return rest
    chunks = block[:, :end].unflatten(1, (-1, _CHUNK)).transpose(0, 1)
    return rest + (chunks @ chunks.mT).sum(0)


class GradientStore:
    """One gradient for each *slot*, usually a task. Fill it between `begin` and `finish`, then read it.

    The `shared` parameters lie in one [slots, width] matrix, the embedding `tables` last and with only the rows that
    the step touched. Task-specific parameters are kept for the slots that reach them alone.

    `finish` sums over ranks, and leaves each rank a share of the matrix's columns; only the combined gradient is
    gathered again. Parameters that FSDP has sharded arrive summed, and each rank holds its own shards throughout.
    """

    def __init__(
        self, parameters: ParameterTable, tables: Collection[Tensor] = (), process_group: ProcessGroup | None = None
    ) -> None:
        self.shared = shared = list(parameters.shared)
        self._parameters = [*shared, *parameters.task_specific]
        process_group = process_group or ProcessGroup()
        sharded = any(map(is_sharded, self._parameters))
        self._replicas, self._shards = (ProcessGroup(), process_group) if sharded else (process_group, ProcessGroup())
        self._process_group = process_group
        self._shapes = {parameter: local(parameter).shape for parameter in self._parameters}
        sparse = set(tables)
        self._lookups: dict[Tensor, list[tuple[int, Tensor, Tensor]]] = {p: [] for p in shared if p in sparse}
        self._dense = [parameter for parameter in shared if parameter not in sparse]
        self._columns: dict[Tensor, slice] = {}
        self._dense_sizes = [self._shapes[parameter].numel() for parameter in self._dense]
        self._dense_width = self._lay_out(0, dict(zip(self._dense, self._dense_sizes, strict=True)))
        first = local(self._parameters[0])
        self._like = torch.empty(0, dtype=torch.promote_types(first.dtype, torch.float32), device=first.device)
        self._buffer = self._like
        self._places: list[dict[Tensor, Tensor]] = []  # each slot's views of the buffer
        self._combined: Tensor | None = None
        # Whole tables, kept since fresh pages are slow, each with the rows that were last written.
        self._table_gradients: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = {}

    def _lay_out(self, start: int, sizes: Mapping[Tensor, int]) -> int:
        for parameter, size in sizes.items():
            self._columns[parameter] = slice(start, start + size)
            start += size
        return start

    # Filling

    def begin(self, slots: int) -> None:
        self.slots = slots
        if len(self._buffer) < slots:
            self._buffer = self._matrix = self._assigned = self._like  # free the old one first
            self._places = []
            # On CPU, the pages kept for table rows cost nothing until they are used.
            capacity = sum(self._shapes[parameter].numel() for parameter in self.shared) + self._replicas.size
            self._buffer = self._like.new_empty(slots, capacity + -capacity % _ALIGNMENT)
            self._places = [dict(self._dense_views(vector)) for vector in self._buffer]
        self._is_zeroed = False
        self.task_specific: list[dict[Tensor, Tensor]] = [{} for _ in range(slots)]
        self._written: list[set[Tensor]] = [set() for _ in range(slots)]
        for lookups in self._lookups.values():
            lookups.clear()

    def _dense_views(self, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter, piece in zip(self._dense, vector[: self._dense_width].split(self._dense_sizes), strict=True):
            yield parameter, piece if parameter.ndim == 1 else piece.view(self._shapes[parameter])

    def zero_unwritten(self) -> None:
        """Clear what the last step has left in the matrix. Until then, a first write must overwrite."""
        if not self._is_zeroed and not any(self._written):
            self._buffer[: self.slots, : self._dense_width].zero_()
        elif not self._is_zeroed:
            for places, written in zip(self._places, self._written, strict=False):
                for parameter in places.keys() - written:
                    places[parameter].zero_()
        self._is_zeroed = True

    def _place(self, slot: int, parameter: Tensor) -> tuple[Tensor, bool]:
        """Where the slot's gradient goes, and whether that still holds leftovers."""
        fresh = parameter not in self._written[slot]
        self._written[slot].add(parameter)
        if (place := self._places[slot].get(parameter)) is not None:
            return place, fresh and not self._is_zeroed
        if fresh:
            self.task_specific[slot][parameter] = self._like.new_empty(self._shapes[parameter])
        return self.task_specific[slot][parameter], fresh

    def add(self, slot: int, parameter: Tensor, gradient: Tensor) -> None:
        if is_sharded(gradient):
            gradient = local(gradient) * self._process_group.size  # FSDP averages
        if parameter in self._lookups:
            ids = gradient.any(1).nonzero()[:, 0]
            return self.add_rows(slot, parameter, ids, gradient[ids])
        place, fresh = self._place(slot, parameter)
        place.copy_(gradient) if fresh else place.add_(gradient)

    def add_product(self, slot: int, parameter: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left.T @ right`."""
        place, fresh = self._place(slot, parameter)
        kernels.add_product(place, left, right, fresh=fresh)

    def add_rows(self, slot: int, parameter: Tensor, ids: Tensor, rows: Tensor) -> None:
        """Add `rows[i]` to row `ids[i]` of an embedding's gradient."""
        if parameter in self._lookups:
            self._written[slot].add(parameter)
            self._lookups[parameter].append((slot, ids, rows))
        else:
            place, fresh = self._place(slot, parameter)
            (place.zero_() if fresh else place).index_add_(0, ids, rows.to(place.dtype))

    def clear(self, slots: Collection[int]) -> None:
        """Undo what was added to these slots."""
        for slot in slots:
            self._buffer[slot, : self._dense_width].zero_()
            self._written[slot].intersection_update(self._dense)
            self.task_specific[slot].clear()
        for lookups in self._lookups.values():
            lookups[:] = [lookup for lookup in lookups if lookup[0] not in slots]

    def by_slot(self, parameter: Tensor) -> Tensor:
        """A shared parameter's gradients [slots, …], to add to after `zero_unwritten`."""
        self._written[0].add(parameter)
        return self._buffer[: self.slots, self._columns[parameter]].unflatten(1, self._shapes[parameter])

    def note_written(self, parameters: Collection[Tensor]) -> None:
        """For a replayed graph, which adds to the views that `by_slot` gave when it was recorded."""
        self._written[0].update(parameters)

    @property
    def address(self) -> int:
        """Changes when those views become stale."""
        return self._buffer.data_ptr()

    def finish(self) -> None:
        self.zero_unwritten()
        self._agree_on_what_was_reached()
        sizes = {table: len(rows) * table.shape[1] for table, rows in self._table_rows.items()}
        self._width = width = self._lay_out(self._dense_width, sizes)
        self._matrix = self._buffer[: self.slots, : width + -width % self._replicas.size]
        self._matrix[:, self._dense_width :].zero_()
        for table, lookups in self._lookups.items():
            for slot, ids, rows in lookups:
                block = self._matrix[slot, self._columns[table]].view(-1, table.shape[1])
                block.index_add_(0, torch.searchsorted(self._table_rows[table], ids), rows.to(block.dtype))
            lookups.clear()
        if self._replicas.size > 1:
            self._sum_over_replicas()

    def _sum_over_replicas(self) -> None:
        for gradient in self._matrix:
            self._replicas.reduce_scatter(gradient)
        task_specific = [
            gradients[parameter]
            for gradients in self.task_specific
            for parameter in self._parameters
            if parameter in gradients
        ]
        if task_specific:
            totals = self._replicas.sum(torch.cat([gradient.flatten() for gradient in task_specific]))
            for gradient, total in zip(
                task_specific, totals.split([gradient.numel() for gradient in task_specific]), strict=True
            ):
                gradient.copy_(total.view_as(gradient))

    def _agree_on_what_was_reached(self) -> None:
        """Ranks look up different rows, and one rank's batch may not reach a parameter at all."""
        self._table_rows: dict[Tensor, Tensor] = {}
        for table, lookups in self._lookups.items():
            seen = torch.zeros(len(table), dtype=torch.bool, device=table.device)
            for _, ids, _ in lookups:
                seen[ids] = True
            self._table_rows[table] = self._replicas.any(seen).nonzero()[:, 0]
        if self._replicas.size > 1:
            reached = torch.tensor(
                [[parameter in written for parameter in self._parameters] for written in self._written]
            )
            for slot, number in (self._replicas.any(reached) & ~reached).nonzero().tolist():
                parameter = self._parameters[number]
                if parameter in self._lookups or parameter in self._places[slot]:
                    self._written[slot].add(parameter)
                else:
                    self._place(slot, parameter)[0].zero_()
        self._reached = set().union(*self._written)

    def fold(self, source: int, slot: int, coefficient: float) -> None:
        """Add a multiple of one finished slot to another."""
        self._matrix[slot].add_(self._matrix[source], alpha=coefficient)
        for parameter, gradient in self.task_specific[source].items():
            self.task_specific[slot][parameter] = self.task_specific[slot].get(parameter, 0) + coefficient * gradient

    def keep(self, slots: int) -> None:
        """Forget all but the first slots."""
        self.slots, self._matrix, self.task_specific = slots, self._matrix[:slots], self.task_specific[:slots]

    # Reading

    @property
    def _share(self) -> slice:
        """The columns that this rank holds."""
        return self._replicas.share(self._matrix.shape[1])

    def _blocks(self) -> Iterator[tuple[Tensor, slice, Tensor]]:
        """Each shared parameter, the columns of it that this rank holds, and their [slots, columns] block."""
        share = self._share
        for parameter in self.shared:
            columns = self._columns[parameter]
            start = min(max(columns.start, share.start), columns.stop)
            span = slice(start, max(start, min(columns.stop, share.stop)))
            yield parameter, span, self._matrix[:, span]

    def gram(self, *, per_tensor: bool = False) -> Tensor:
        """The slots' inner products over the shared parameters, [slots, slots] on their device.

        With `per_tensor`, one such matrix for each parameter.
        """
        if not self.shared:  # a callback has frozen them all
            gram = self._like.new_zeros((0,) * per_tensor + (self.slots, self.slots))
        elif per_tensor:
            gram = torch.stack([_gram(block) for _, _, block in self._blocks()])
        else:
            gram = _gram(self._matrix[:, self._share])
        return self._process_group.sum(gram)

    def task_specific_dots(self, vectors: Sequence[Mapping[Tensor, Tensor]]) -> Tensor:
        """Each slot's inner product with its own one of `vectors`, over the task-specific parameters that both have."""
        dots = self._like.new_zeros(len(vectors))
        for slot, vector in enumerate(vectors):
            for parameter, gradient in self.task_specific[slot].items():
                if parameter in vector:
                    dots[slot] += gradient.flatten().dot(vector[parameter].flatten().to(gradient.dtype))
        return self._shards.sum(dots)

    def task_specific_squares(self) -> Tensor:
        """Each slot's squared norm over the task-specific parameters, in the same few calls for any number of them."""
        owners = [slot for slot, gradients in enumerate(self.task_specific) for _ in gradients]
        if not owners:
            return self._like.new_zeros(self.slots)
        norms = torch.stack(torch._foreach_norm([own for slot in self.task_specific for own in slot.values()]))
        owned = kernels.to_device(np.arange(self.slots)[:, None] == owners, norms.device)
        return self._shards.sum(torch.where(owned, norms.square(), 0).sum(1))

    def dots(self, vector: Mapping[Tensor, Tensor]) -> Tensor:
        """Each slot's inner product, over all parameters, with something shaped like a `snapshot`."""
        totals = self._like.new_zeros(self.slots)
        for parameter, span, block in self._blocks():
            values = vector[parameter].flatten()[span.start - self._columns[parameter].start :][: block.shape[1]]
            totals += block @ values.to(block.dtype)
        return kernels.to_host(self._process_group.sum(totals) + self.task_specific_dots([vector] * self.slots))[0]

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The parameters' present values, as far as this step's gradients reach."""
        for parameter in dict.fromkeys([*self.shared, *(key for gradients in self.task_specific for key in gradients)]):
            rows = self._table_rows.get(parameter)
            yield parameter, local(parameter) if rows is None else local(parameter).index_select(0, rows)

    def snapshot(self) -> dict[Tensor, Tensor]:
        return {parameter: values.clone() for parameter, values in self.weights()}

    def assign(self, coefficients: Tensor, factors: Sequence[float]) -> None:
        """Set `.grad`: the slots combined by `coefficients`, and each slot's task-specific gradients times its factor.

        The coefficients are [slots] or [parameters, slots]. A parameter that no slot reached keeps None, so that the
        optimiser leaves it alone.
        """
        if self._combined is None:
            self._combined = self._like.new_empty(self._buffer.shape[1])
        combined = self._combined[: self._matrix.shape[1]]
        spans = [span for _, span, _ in self._blocks()] if coefficients.ndim == 2 else [self._share]
        for span, weights in zip(spans, coefficients.to(self._like).view(len(spans), self.slots), strict=True):
            torch.mv(self._matrix[:, span].T, weights, out=combined[span])
        task_specific: dict[Tensor, Tensor] = {}
        for gradients, factor in zip(self.task_specific, factors, strict=True):
            for parameter, gradient in gradients.items():  # tasks may have one in common
                task_specific[parameter] = (
                    gradient * factor + task_specific[parameter] if parameter in task_specific else gradient * factor
                )
        self._set_gradients(combined, task_specific)

    def assign_only_slot(self) -> None:
        """Let `.grad` be the one slot's gradient itself, which spares a copy and leaves nothing to read afterwards."""
        self._set_gradients(self._matrix[0], self.task_specific[0])

    def _set_gradients(self, shared: Tensor, task_specific: dict[Tensor, Tensor]) -> None:
        self._assigned = shared[: self._width]
        for parameter, gradient in (self._unflatten(shared, None) | task_specific).items():
            parameter.grad = from_local(
                gradient if gradient.dtype == parameter.dtype else gradient.to(parameter.dtype), parameter
            )

    def clip(self, max_norm: float) -> Tensor:
        """`clip_grad_norm_` for unsharded gradients as `assign` left them: most are views of one vector."""
        own = [p.grad for p in self._parameters[len(self.shared) :] if p.grad is not None]
        norms = torch._foreach_norm(own) if own else []
        norm = torch.linalg.vector_norm(torch.stack([_gram(self._assigned[None])[0, 0].sqrt(), *norms]))
        if not norm.is_cpu or norm > max_norm:  # on an accelerator, looking would cost more than multiplying
            tables = {table: table.grad for table in self._table_rows if table.grad is not None}
            copies = [p.grad for p in self._dense if p.dtype != self._like.dtype and p.grad is not None]
            torch._foreach_mul_([self._assigned, *own, *copies], (max_norm / (norm + 1e-6)).clamp(max=1))
            for table, gradient in tables.items():
                rows = self._assigned[self._columns[table]].view(-1, table.shape[1])
                gradient.index_copy_(0, self._table_rows[table], rows.to(gradient.dtype))
        return norm

    def gradient(self, slot: int) -> dict[Tensor, Tensor]:
        """One slot's whole gradient of every parameter that the step reached. It lasts until the next `begin`."""
        shards = self._unflatten(self._matrix[slot], slot) | self.task_specific[slot]
        return {p: full_tensor(from_local(shards[p], p)) for p in self._parameters if p in shards}

    def _unflatten(self, vector: Tensor, slot: int | None) -> dict[Tensor, Tensor]:
        self._replicas.all_gather(vector)
        found = {parameter: view for parameter, view in self._dense_views(vector) if parameter in self._reached}
        for table, rows in self._table_rows.items():
            if table in self._reached:
                kept, written = self._table_gradients.get((slot, id(table))) or (
                    self._like.new_zeros(table.shape),
                    rows,
                )
                # Callbacks and optimisers may write anywhere in a `.grad`.
                kept.zero_() if slot is None else kept.index_fill_(0, written, 0)
                found[table] = kept.index_copy_(0, rows, vector[self._columns[table]].view(-1, table.shape[1]))
                self._table_gradients[slot, id(table)] = kept, rows
        return found
