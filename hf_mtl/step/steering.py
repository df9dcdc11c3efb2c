"""Let each noisy task's trusted rows act on its gradient, before the gradient method sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..data.feed import Batch
from ..gradients.store import GradientStore
from ..methods import projection_coefficient
from ..noise import Masking, Projection
from .passes import Guide, MicroBatches, Passes, Route

_TRUSTED = 2  # keeps the trusted rows' dropout apart from the noisy rows'


@dataclass
class Steer:
    """How one task is steered in one step, and by which of this rank's rows."""

    method: Masking | Projection
    trusted: Batch


class Steering:
    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._guides: GradientStore | None = None

    def backward(
        self,
        store: GradientStore,
        micro_batches: MicroBatches,
        routes: Mapping[str, Route],
        steers: Mapping[str, Steer],
        step: int,
        loss_scale: float,
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Leave each task's steered gradient in its own slot. Returns the summed losses, and figures for the log."""
        masked = {name: steer for name, steer in steers.items() if isinstance(steer.method, Masking)}
        projected = {name: steer for name, steer in steers.items() if name not in masked}
        guides = self._guide(masked, step, loss_scale)
        guided = {name: replace(route, guide=guides.get(name)) for name, route in routes.items()}

        store.begin(len(routes) + len(projected))
        sums = self._passes.backward(micro_batches, guided, store, [step])
        self._trusted_backward(store, projected, len(routes), step, loss_scale)
        store.finish()

        figures = {}
        for name, guide in guides.items():
            kept, units = self._passes.team.total(guide.tally).tolist()
            figures[f"{name}/masked"] = 1 - kept / units
            if getattr(masked[name].method, "normaliser", None) == "kept" and kept:
                store.fold(routes[name].slot, routes[name].slot, units / kept - 1)
        gram = store.gram() if projected else None
        for trusted, name in enumerate(projected, len(routes)):
            assert gram is not None
            dots = gram[trusted] + store.head_dots([store.heads[trusted]] * store.slots)
            coefficient = projection_coefficient(dots[routes[name].slot].item(), dots[trusted].item())
            store.fold(trusted, routes[name].slot, coefficient)
            figures[f"{name}/trusted_weight"] = coefficient
        store.keep(len(routes))
        return sums, figures

    def _guide(self, masked: Mapping[str, Steer], step: int, loss_scale: float) -> dict[str, Guide]:
        if not masked:
            return {}
        store = self._guides = self._guides or self._passes.new_store()
        store.begin(len(masked))
        self._trusted_backward(store, masked, 0, step, loss_scale)
        store.finish()
        guides = {}
        for slot, (name, steer) in enumerate(masked.items()):
            direction: dict[Tensor, Tensor] = store.gradient(slot)
            if loss_scale != 1:  # two scaled factors would overflow half precision
                direction = {parameter: gradient / loss_scale for parameter, gradient in direction.items()}
            per_row = getattr(steer.method, "unit", None) == "row" or not self._passes.model.task(name).spec.per_word
            guides[name] = Guide(direction, per_row)
        return guides

    def _trusted_backward(
        self, store: GradientStore, steers: Mapping[str, Steer], first_slot: int, step: int, loss_scale: float
    ) -> None:
        if steers:
            batches: Sequence[Batch] = [steer.trusted for steer in steers.values()]
            units = self._passes.units([batches])
            routes = {name: Route(slot, loss_scale / units[name]) for slot, name in enumerate(steers, first_slot)}
            self._passes.backward([batches], routes, store, [step, _TRUSTED])
