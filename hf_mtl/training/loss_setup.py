"""A script whose own losses are the tasks: those that it names, or one for each of its datasets."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .. import compat
from ..batching.loader import Loader, TrainerBatch, TrainerLoader
from ..batching.rows import RowSource
from ..batching.script_rows import ScriptRows, ScriptSource
from ..batching.sources import DataSource
from ..errors import UserError
from ..gradients.reach import reached_parameters, table_of
from ..options import is_one_of
from ..step.named_losses import NamedLossObjective, named_losses, scalar
from ..step.objective import Objective
from ..step.resolving import Methods
from ..tasks import Task, check_names
from .arguments import check_stock_arguments, refuse_overrides
from .devices import compiler_options
from .loss_scorer import LossScorer
from .script_setup import SOLE_TASK, ScriptSetup, keeping_random_state
from .scripts import is_users_class
from .task_data import nothing_trained

logger = logging.getLogger("hf_mtl")

_ROUNDING = 0.01  # of a sum in bfloat16
_PROBED_BATCHES = 32  # at most, while some loss has not yet had a label to learn from


@dataclass
class _Probe:
    """What the batches of one dataset showed."""

    keys: list[str]  # under which the user gave it
    rows: ScriptRows
    reached: dict[str, set[Tensor]]  # the parameters of each task that learns from it
    is_named: bool


class LossSetup(ScriptSetup):
    """With one dataset and no sampler, the batches are `Trainer`'s own."""

    def __init__(self, trainer: Any, peft_config: Any, tasks: Sequence[Task] | None) -> None:
        super().__init__(trainer, peft_config, tasks)
        self._probes: list[_Probe] = []
        self._probed_with: list[Any] = []

    # Finding the losses

    def _losses(
        self, inputs: Mapping[str, Any], count: Tensor | None = None, *, with_outputs: bool = False
    ) -> tuple[Any, Any]:
        """A mapping of named losses or else one loss, each a mean over the batch. Then the model's outputs."""
        trainer = self.trainer
        if self.has_user_loss or not is_users_class(trainer.model):
            found = self._loss(inputs, count, return_outputs=with_outputs)
            found, outputs = found if isinstance(found, tuple) else (found, None)
            return (found, outputs) if named_losses(found) is None else (named_losses(found), outputs or found)
        with trainer.compute_loss_context_manager():
            outputs = trainer.model(**compat.to_device(trainer, dict(inputs)))
        if (found := named_losses(outputs)) is None:
            first = outputs[0] if isinstance(outputs, tuple | list) else None
            return outputs.get("loss") if isinstance(outputs, Mapping) else first, outputs
        if not isinstance(found, Mapping):
            raise UserError(f"The model's `losses` must map task names to losses, but is a {type(found).__name__}.")
        return found, outputs

    def probes(self) -> list[_Probe]:
        """They are run again when the data, the model or its frozen layers have changed."""
        trainer = self.trainer
        if trainer.train_dataset is None:
            return []
        trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        if list(map(id, given := [trainer.train_dataset, *trainable])) != list(map(id, self._probed_with)):
            datasets, groups = self._train_datasets(), {}  # type: ignore[var-annotated]
            collators = trainer.data_collator if isinstance(trainer.data_collator, Mapping) else {}
            for key, dataset in datasets.items():
                groups.setdefault((id(dataset), id(collators.get(key))), []).append(key)
            self._probes = [probe for keys in groups.values() for probe in self._probe(keys, datasets, set(trainable))]
            self._probed_with = given
        return self._probes

    def _probe(self, keys: list[str], datasets: Mapping[str, Any], trainable: set[Tensor]) -> list[_Probe]:
        rows = ScriptRows(*self._collatable(keys[0], datasets[keys[0]]), keeping_random_state)
        size, reached = self.args.per_device_train_batch_size, {}  # type: ignore[var-annotated]
        order = np.resize(np.random.default_rng(0).permutation(len(rows)), (_PROBED_BATCHES, min(size, len(rows))))
        idle = {task.name for task in self._declared or () if not task.weight}
        for index in order:
            with self._probing(training=True), self.trainer.accelerator.autocast():
                try:
                    inputs = rows.take(index).inputs
                    found, outputs = self._losses(inputs, compat.count_labels(self.trainer, [inputs]))
                except Exception as error:
                    error.add_note("A batch is run before training, to find its losses and the parameters of each.")
                    raise
            if found is None:
                raise UserError(
                    f"Task {self._names(keys)[0]!r}: its loss is missing. Let forward or compute_loss return "
                    '{"losses": {name: loss}}, and check that the batches hold its labels.'
                )
            losses = found if (is_named := isinstance(found, Mapping)) else dict.fromkeys(self._names(keys), found)
            own = [name for name in losses if name in keys or (name not in datasets and losses[name] is not None)]
            for name in own or self._names(keys):
                reached.setdefault(name, set()).update(trainable & reached_parameters(scalar(losses, name)))
            if not (constant := [name for name in reached if not reached[name] and name not in idle]):
                break
        else:
            problem = f"Task {constant[0]!r}: its loss depended on no trainable parameter in {len(order)} batches."
            if all(parameter.requires_grad for parameter in self.trainer.model.parameters()):
                raise UserError(f"{problem} Do not detach it, or set the task's weight to 0.")
            logger.warning("%s Unless its layers are only frozen for now, it teaches nothing.", problem)
        if is_named:
            self._check_total(found, outputs)
            return [_Probe(keys, rows, reached, True)]
        return [_Probe([key], rows, {name: reached[name]}, False) for key, name in zip(keys, reached, strict=True)]

    def _check_total(self, losses: Mapping[str, Any], outputs: Any) -> None:
        """A script may still return the total that it used to train on, with weights that are then lost."""
        if "loss" in losses and len(losses) > 1:
            raise UserError(
                "Each named loss is trained on, so a total named 'loss' would count the others twice. Leave it out, "
                "and give its weights as Task(name, weight=…)."
            )
        if isinstance(outputs, Mapping) and isinstance(total := outputs.get("loss"), Tensor) and total.numel() == 1:
            weights = {task.name: task.weight for task in self._declared or ()}
            parts = {name: loss for name, loss in losses.items() if isinstance(loss, Tensor) and loss.numel() == 1}
            ours = sum(weights.get(name, 1.0) * loss.item() for name, loss in parts.items())
            if abs(total.item() - ours) > _ROUNDING * abs(ours):
                logger.warning(
                    "The output's `loss` (%.4g) is not trained on, and differs from the weighted sum of its `losses` "
                    "(%.4g), which is. Name every term, and give its weight as Task(name, weight=…).",
                    total.item(),
                    ours,
                )

    def _names(self, keys: Sequence[str]) -> Sequence[str]:
        """For a loss that has none."""
        return keys if self._is_keyed or not self._declared else [self._declared[0].name]

    @property
    def is_named(self) -> bool:
        return any(probe.is_named for probe in self.probes())

    def read_sources(self) -> tuple[list[DataSource], dict[str, RowSource]]:
        self.check_settings()
        declared, origins = {task.name: task for task in self._declared or ()}, {}  # type: ignore[var-annotated]
        for probe in (probes := self.probes()):
            for name in probe.reached:
                if origins.setdefault(name, probe) is not probe:
                    raise UserError(
                        f"Task {name!r}: its loss comes from both {origins[name].keys[0]!r} and {probe.keys[0]!r}. "
                        "Give it another name for each, or a dataset under its own name."
                    )
        if probes and (missing := [name for name in declared if name not in origins]):
            raise declared[missing[0]].error(
                f"its loss is missing: the training batches give only {list(origins)}. Let forward or compute_loss "
                f'return {{"losses": {{"{missing[0]}": …}}}}, or leave the task out.'
            )
        self.tasks = list((declared | {name: Task(name) for name in origins if name not in declared}).values())
        check_names(self.tasks)
        if probes and not self.is_named and not is_users_class(self.trainer.model):
            self.tasks = self._of_the_models_kind(self.tasks)  # for the card
        sources: list[DataSource] = []
        for probe in probes:
            tasks = [task for task in self.tasks if task.name in probe.reached and task.weight]
            if len({task.batch_size for task in tasks}) > 1:
                raise tasks[0].error("it shares its batches with other losses. Give them all the same batch_size.")
            sources += [ScriptSource(probe.rows, tasks)] if tasks else []  # type: ignore[arg-type]
        if probes and not sources:
            raise nothing_trained()
        if not probes or self.is_named:
            self.scorer = LossScorer(self.trainer, self._losses)
        return sources, {}

    # Training

    def check_settings(self) -> None:
        trainer = self.trainer
        check_stock_arguments(self.args)
        if trainer.trusted_dataset is not None or self.args.trusted_holdout:
            raise UserError(
                "Trusted rows need each row's own loss, but this script's model or compute_loss gives one for a whole "
                "batch. Leave trusted_dataset out, or write the loss as a TaskKind."
            )
        if trainer.is_fsdp_enabled:
            raise UserError("Under FSDP, a script's own losses do not show which parameters they share. Use DDP.")
        if self.sources and not self._uses_trainers_batches:
            reason = "the sampler draws the rows of each step. Pass one dataset and no sampler"
            refuse_overrides(trainer, ["get_train_dataloader", compat.TRAIN_SAMPLER_HOOK], reason)
            if self.args.train_sampling_strategy not in ("random", "sequential"):
                raise UserError(f"train_sampling_strategy must be 'random' or 'sequential', since {reason} instead.")
        if self.args.label_smoothing_factor and self._probes and self.is_named and not self.has_user_loss:
            raise UserError("label_smoothing_factor cannot act on a model's named losses. Smooth within them instead.")

    @property
    def _uses_trainers_batches(self) -> bool:
        has_own_size = any(task.batch_size for task in self.tasks)
        return len(self.sources) == 1 and is_one_of(self.args.sampler, "auto", "all") and not has_own_size

    def _reached(self) -> dict[str, set[Tensor]]:
        reached = {name: parameters for probe in self.probes() for name, parameters in probe.reached.items()}
        return {task.name: reached[task.name] for task in self.tasks if task.weight}

    def backbone(self) -> nn.Module:
        reached = self._reached()
        return nn.ParameterList(table_of(list(set().union(*reached.values())), reached).shared)

    def plan(self) -> tuple[Loader[Any], Methods]:
        loader, methods = super().plan()
        if methods.method.shared_encoder:
            raise UserError("shared_encoder needs the encoder's output, which a script's own losses hide. Turn it off.")
        return loader, methods

    def loader(self) -> Loader[Any]:
        if self._uses_trainers_batches:
            return TrainerLoader(self.sources, self.layout, self.data_seed)
        return super().loader()

    def dataloader(self, super_call: Callable[[], DataLoader[Any]]) -> DataLoader[Any]:
        if not self._uses_trainers_batches:
            return super().dataloader(super_call)
        trainer, given = self.trainer, self.trainer.train_dataset
        key = self._probe_of(self.sources[0].tasks[0].name).keys[0]
        trainer.train_dataset = given[key] if self._is_keyed else given
        try:
            with self._serving(key):
                return super_call()
        finally:
            trainer.train_dataset = given

    def _probe_of(self, task: str) -> _Probe:
        return next(probe for probe in self._probes if task in probe.reached)

    def objective(self, loader: Loader[Any]) -> Objective[Any]:
        trainer = self.trainer
        table = table_of([p for p in trainer.model.parameters() if p.requires_grad], self._reached())
        if not (is_named := self.is_named):
            self._average_micro_batches()
        sizes = {"shared": table.shared} | {f"only {name}": own for name, own in table.by_task.items() if own}
        shown = ", ".join(f"{sum(p.numel() for p in parameters):,} {name}" for name, parameters in sizes.items())
        logger.info("Training on the script's own batches and losses. Parameters: %s.", shown)
        if compiler_options(trainer.accelerator):
            logger.warning("torch_compile has no effect on a script's own losses.")
        return NamedLossObjective(
            trainer.model,
            table,
            self._named_shares if is_named else self._sole_share,
            lambda batches: None if is_named else compat.count_labels(trainer, batches),
            trainer.process_group,
            seed=self.args.seed,
        )

    @property
    def needs_finite_losses(self) -> bool:
        return True

    def _sole_share(self, names: Sequence[str], batch: TrainerBatch) -> dict[str, Tensor]:
        losses = dict.fromkeys(names, self._loss(batch.inputs, batch.num_items_in_batch))
        return {name: scalar(losses, name) / self._divisor(batch) for name in names}

    def _named_shares(self, names: Sequence[str], batch: TrainerBatch) -> dict[str, Tensor]:
        found, _ = self._losses(batch.inputs)
        losses = found if isinstance(found, Mapping) else dict.fromkeys(names if len(names) == 1 else (), found)
        known = {task.name for task in self.tasks}
        if new := [name for name in losses if name not in known and losses[name] is not None]:
            raise UserError(
                f"Task {new[0]!r}: its loss was missing from the first batch, but a later one has it. Return it for "
                "each of the task's batches, as a zero tensor where no row has a label."
            )
        return {name: scalar(losses, name) / batch.accumulation for name in names}

    def logged(self, metrics: dict[str, float]) -> dict[str, float]:
        is_nameless = [task.name for task in self.tasks] == [SOLE_TASK] and not self._is_keyed
        return {name: value for name, value in metrics.items() if not (is_nameless and "/" in name)}

    # Evaluating

    def loss_metrics(self, prefix: str) -> dict[str, float]:
        if self.scorer is None or not (losses := self.scorer.means()):
            return {}
        base, key, auxiliary = prefix, self._evaluated or "", {task.name for task in self.tasks if not task.primary}
        if self._is_keyed and key in self.trainer.train_dataset:
            # As in training, a dataset does not answer for a task that has one of its own.
            base, names = prefix.removesuffix(f"_{key}"), self.trainer.train_dataset.keys() - {key}
            losses = {name or key: loss for name, loss in losses.items() if name not in names}
        counted = [loss for name, loss in losses.items() if name not in auxiliary] or list(losses.values())
        overall = {f"{prefix}_loss": sum(counted) / len(counted)} if counted else {}
        return overall | {f"{base}_{name}_loss": loss for name, loss in losses.items() if name}
