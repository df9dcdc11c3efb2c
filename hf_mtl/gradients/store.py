"""Several gradients of one model, side by side."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from .. import kernels


class GradientStore:
    """One gradient for each *slot*, usually a task. Fill it between `begin` and `finish`, then read it.

    Shared parameters lie in one [slots, width] matrix, the embedding `tables` last and with only the rows that the
    step touched. Any other parameter is a head's, and is kept for its own slot alone.
    """

    def __init__(self, shared: Sequence[nn.Parameter], tables: Collection[nn.Parameter] = ()) -> None:
        self.shared = list(shared)
        self.tables = [parameter for parameter in shared if any(parameter is table for table in tables)]
        self._lookups: dict[Tensor, list[tuple[int, Tensor, Tensor]]] = {table: [] for table in self.tables}
        self._dense = [parameter for parameter in shared if parameter not in self._lookups]
        self._columns: dict[Tensor, slice] = {}
        self._dense_width = self._lay_out(0, {parameter: parameter.numel() for parameter in self._dense})
        self._like = (
            shared[0].new_empty(0, dtype=torch.promote_types(shared[0].dtype, torch.float32))
            if shared
            else torch.empty(0)
        )
        self._buffer = self._like.new_empty(0, 0)
        self._outputs: dict[Tensor, Tensor] = {}
        self.begin(0)

    def _lay_out(self, start: int, sizes: dict[nn.Parameter, int]) -> int:
        for parameter, size in sizes.items():
            self._columns[parameter] = slice(start, start + size)
            start += size
        return start

    # Filling

    def begin(self, slots: int) -> None:
        self.slots = slots
        if len(self._buffer) < slots:
            self._buffer = self._like  # free the old one first
            # On CPU, the pages kept for table rows cost nothing until they are used.
            self._buffer = self._like.new_empty(slots, sum(parameter.numel() for parameter in self.shared))
        self.heads: list[dict[Tensor, Tensor]] = [{} for _ in range(slots)]
        self._written: list[set[Tensor]] = [set() for _ in range(slots)]
        self._table_rows: dict[Tensor, Tensor] = {}
        for lookups in self._lookups.values():
            lookups.clear()

    def _place(self, slot: int, parameter: Tensor) -> tuple[Tensor, bool]:
        """Where the slot's gradient goes, and whether that still holds leftovers."""
        fresh = parameter not in self._written[slot]
        self._written[slot].add(parameter)
        if parameter in self._columns:
            return self._buffer[slot, self._columns[parameter]].view(parameter.shape), fresh
        if fresh:
            self.heads[slot][parameter] = torch.empty_like(
                parameter, dtype=torch.promote_types(parameter.dtype, torch.float32)
            )
        return self.heads[slot][parameter], fresh

    def add(self, slot: int, parameter: Tensor, gradient: Tensor) -> None:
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

    def finish(self) -> None:
        self.touched = set().union(*self._written)
        self._table_rows = self._looked_up_rows()
        width = self._lay_out(
            self._dense_width, {table: len(self._table_rows[table]) * table.shape[1] for table in self.tables}
        )
        self._matrix = self._buffer[: self.slots, :width]
        self._matrix[:, self._dense_width :].zero_()
        for slot, written in enumerate(self._written):
            for parameter in self._dense:
                if parameter not in written:
                    self._matrix[slot, self._columns[parameter]].zero_()
        for table, lookups in self._lookups.items():
            for slot, ids, rows in lookups:
                block = self._matrix[slot, self._columns[table]].view(-1, table.shape[1])
                block.index_add_(0, torch.searchsorted(self._table_rows[table], ids), rows.to(block.dtype))
            lookups.clear()

    def _looked_up_rows(self) -> dict[Tensor, Tensor]:
        none = self._like.new_empty(0, dtype=torch.int64)
        return {
            table: torch.cat([none, *(ids for _, ids, _ in found)]).unique() for table, found in self._lookups.items()
        }

    # Reading

    def _blocks(self) -> Iterator[tuple[nn.Parameter, Tensor]]:
        for parameter in self.shared:
            yield parameter, self._matrix[:, self._columns[parameter]]

    def gram(self) -> Tensor:
        """The slots' inner products over each shared parameter: [parameters, slots, slots], float64, on the CPU."""
        grams = [kernels.gram(block) for _, block in self._blocks()]
        return torch.stack(grams).cpu().double() if grams else torch.zeros(0, self.slots, self.slots).double()

    def head_dot(self, slot: int, other: int) -> float:
        """The inner product of two slots over the head parameters that both have."""
        theirs = self.heads[other]
        return float(sum((own * theirs[key]).sum() for key, own in self.heads[slot].items() if key in theirs))

    def snapshot(self) -> dict[Tensor, Tensor]:
        """A copy of the parameters, as far as this step's gradients reach."""
        return {
            parameter: parameter.detach()[self._table_rows[parameter]]
            if parameter in self._table_rows
            else parameter.detach().clone()
            for parameter in [*self.shared, *(key for head in self.heads for key in head)]
        }

    def subtract_weights(self, snapshot: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Turn a `snapshot` into itself minus the parameters as they are now."""
        for parameter, earlier in snapshot.items():
            now = parameter.detach()
            earlier.sub_(now[self._table_rows[parameter]] if parameter in self._table_rows else now)
        return snapshot

    def dots(self, vector: dict[Tensor, Tensor]) -> list[float]:
        """Each slot's inner product, heads included, with something shaped like a `snapshot`."""
        totals = self._like.new_zeros(self.slots)
        for parameter, block in self._blocks():
            totals.addmv_(block, vector[parameter].flatten().to(block.dtype))
        return [
            total + float(sum((gradient * vector[key]).sum() for key, gradient in head.items()))
            for total, head in zip(totals.tolist(), self.heads, strict=True)
        ]

    def assign(self, coefficients: Tensor, head_factors: Sequence[float]) -> None:
        """Set `.grad`: the slots combined by `coefficients` [parameters, slots], and each head times its factor.

        A parameter that no slot reached keeps None, so that the optimiser leaves it alone.
        """
        for (parameter, block), weights in zip(self._blocks(), coefficients.to(self._like), strict=True):
            if parameter not in self.touched:
                continue
            if parameter not in self._outputs:
                self._outputs[parameter] = self._like.new_empty(parameter.shape)
            output = self._outputs[parameter]
            if parameter in self._table_rows:
                combined = (weights @ block).view(-1, parameter.shape[1])
                output.zero_().index_copy_(0, self._table_rows[parameter], combined)
            else:
                torch.mv(block.T, weights, out=output.view(-1))
            parameter.grad = output.to(parameter.dtype)
        for head, factor in zip(self.heads, head_factors, strict=True):
            for own, gradient in head.items():
                own.grad = (gradient * factor).to(own.dtype)

    def gradient(self, slot: int) -> dict[Tensor, Tensor]:
        """One slot's gradient of every parameter that it reached, in the parameters' own shapes."""
        found = dict(self.heads[slot])
        for parameter, block in self._blocks():
            if parameter in self._table_rows:
                rows = block[slot].view(-1, parameter.shape[1])
                found[parameter] = block.new_zeros(parameter.shape).index_copy_(0, self._table_rows[parameter], rows)
            elif parameter in self.touched:
                found[parameter] = block[slot].view(parameter.shape)
        return found
