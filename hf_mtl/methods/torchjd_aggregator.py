"""Weights from any TorchJD aggregator that needs only the Gram matrix."""

import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
lazy from torchjd import Stateful, aggregation

from ..errors import UserError, unknown
from .base import GradientMethod, StepTasks
from .checks import require_peers, require_unit_weights

PREFIX = "torchjd:"
# These are declared on the Jacobian, but read only its number of rows.
SHAPE_ONLY = ("Constant", "Mean", "Random", "Sum")


def _aggregator_class(name: str) -> Any:
    if find_spec("torchjd") is None:
        raise UserError(
            f'gradient_method {PREFIX + name!r} needs TorchJD. In a clone of hf_mtl, run: pip install ".[torchjd]"'
        )
    classes = {
        key: cls
        for key, cls in vars(aggregation).items()
        if isinstance(cls, type) and issubclass(cls, aggregation.Aggregator) and not key.endswith("Aggregator")
    }
    usable = [
        key
        for key, cls in classes.items()
        if (issubclass(cls, aggregation.GramianWeightedAggregator) or key in SHAPE_ONLY)
        and not issubclass(cls, Stateful)
    ]
    if name not in classes:
        raise unknown("TorchJD aggregator", name, usable)
    if name not in usable:
        reason = (
            "keeps state by task position, which neither a checkpoint nor a step without some task would preserve"
            if issubclass(classes[name], Stateful)
            else "needs the whole Jacobian, not only its Gram matrix"
        )
        raise UserError(f"TorchJD's {name} {reason}. Choose from: {', '.join(usable)}.")
    return classes[name]


class TorchJDAggregator(GradientMethod):
    """`options` go to the aggregator's constructor. A list, such as `pref_vector`, has one number per trained task."""

    citation = "SimplexLab, TorchJD"
    compares_peers = True

    def __init__(self, aggregator: str, options: Mapping[str, Any]) -> None:
        self.name = PREFIX + aggregator
        self.options = dict(options)
        self._class = _aggregator_class(aggregator)
        self._names: tuple[str, ...] = ()
        self._calls = 0

    def check(self, tasks: StepTasks) -> None:
        require_peers(self.name, tasks)
        require_unit_weights(self.name, tasks)
        self._names = tasks.names
        for key, value in self.options.items():
            if isinstance(value, list) and len(value) != len(tasks.names):
                raise UserError(f"Option {key!r} of {self.name} needs one number for each of {', '.join(tasks.names)}.")
        try:
            self._run(torch.eye(len(tasks.names), dtype=torch.float64), tasks.names)
        except (ImportError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"gradient_method {self.name!r} cannot run with these tasks and options: {error}") from None

    def weigh(self, gram: Tensor, tasks: StepTasks) -> Tensor:
        self._calls += 1
        # Krum alone has a minimum number of tasks, and a step may hold fewer than the run does.
        if self.name == PREFIX + "Krum":
            fewest = max(self.options["n_byzantine"] + 3, self.options.get("n_selected", 1))
            if len(gram) < fewest:
                warnings.warn(f"Steps with under {fewest} tasks are averaged: too few for Krum.", stacklevel=1)
                return gram.new_full([len(gram)], 1 / len(gram))
        return self._run(gram, tasks.names)

    def _run(self, gram: Tensor, names: tuple[str, ...]) -> Tensor:
        weighting = self._weighting(names)
        # Random aggregators must agree across ranks and after a resume, and leave dropout's generator alone.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._calls)
            return weighting(gram)

    def _weighting(self, names: tuple[str, ...]) -> Callable[[Tensor], Tensor]:
        options = dict(self.options)
        for key, value in self.options.items():
            if isinstance(value, list):
                options[key] = torch.tensor([value[self._names.index(name)] for name in names], dtype=torch.float64)
        aggregator = self._class(**options)
        return aggregator.weighting if self._class.__name__ in SHAPE_ONLY else aggregator.gramian_weighting

    def state_dict(self) -> dict[str, Any]:
        return {"calls": self._calls}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._calls = state["calls"]
