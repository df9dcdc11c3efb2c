"""`Trainer` that evaluates each task by its own metrics. A stock script keeps the stock evaluation."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import EarlyStoppingCallback, Seq2SeqTrainer
from transformers.trainer_utils import EvalPrediction, PredictionOutput, speed_metrics

from ..errors import UserError, unknown
from ..tasks.language import LanguageKind
from . import task_data
from .evaluation import EvaluationSet, spread_over
from .publishing import PublishingTrainer
from .tokens import Tokenizer
from .trusted_data import TrustedData, with_standard_errors


class EvaluatingTrainer(PublishingTrainer, Seq2SeqTrainer):
    _stock_script: bool
    _tokenizer: Tokenizer
    _trusted: TrustedData

    def _prepare_validation(self) -> None:
        task_data.by_task("compute_metrics", self.compute_metrics, self.tasks)
        self._validation = self._evaluation_set(self.eval_dataset, "eval_dataset") if self.eval_dataset else None
        self._choose_best_metric()
        generating = [t.name for t in self.tasks if isinstance(t.spec, LanguageKind) and t.spec.generates(t)]
        if self.is_fsdp_enabled and generating:
            raise UserError(
                f"FSDP cannot generate texts to score {generating[0]!r}. Set the task's metric to 'perplexity'."
            )

    def _choose_best_metric(self) -> None:
        args = self.args
        stops_early = any(isinstance(callback, EarlyStoppingCallback) for callback in self.callback_handler.callbacks)
        if stops_early and args.metric_for_best_model is None:
            args.metric_for_best_model, args.greater_is_better = "score", True
        if self._validation is not None and args.metric_for_best_model and self.compute_metrics is None:
            names = self._validation.metric_names(self.model)
            if args.metric_for_best_model.removeprefix("eval_") not in names:
                raise unknown("metric_for_best_model", args.metric_for_best_model, names)

    def _evaluation_set(self, dataset: Any, what: str, *, scored: bool = True, quiet: bool = False) -> EvaluationSet:
        datasets = task_data.datasets_by_task(what, dataset, self.tasks)
        return EvaluationSet(self._tokenizer, self.tasks, datasets, scored=scored, quiet=quiet)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, float]:
        """`<prefix>_<task>_<metric>`, with `<prefix>_loss` and `<prefix>_score` averaging the primary tasks."""
        if not isinstance(eval_dataset, str | None):
            self._trusted.report_overlap(eval_dataset, "test" if metric_key_prefix == "test" else "validation")
        if self._stock_script:
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **generation)
            self._note_scores(metrics, metric_key_prefix, eval_dataset)
            return metrics
        _refuse_generation_options(generation)
        data = self._validation if eval_dataset is None else self._evaluation_set(eval_dataset, "eval_dataset")
        if data is None:
            raise UserError("There is nothing to evaluate on. Pass an eval_dataset.")
        _, metrics = self._score(data, metric_key_prefix)
        self._note_scores(metrics, metric_key_prefix, eval_dataset)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)  # type: ignore[has-type]
        return metrics

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> PredictionOutput:
        """Logits and label ids as dictionaries by task, and the metrics of the tasks whose labels are there."""
        self._trusted.report_overlap(test_dataset, "test")
        if self._stock_script:
            output = super().predict(test_dataset, ignore_keys, metric_key_prefix, **generation)
            self._note_scores(output.metrics, metric_key_prefix, test_dataset)
            return output
        _refuse_generation_options(generation)
        data = self._evaluation_set(test_dataset, "test_dataset", scored=False)
        logits, metrics = self._score(data, metric_key_prefix)
        self._note_scores(metrics, metric_key_prefix, test_dataset)
        arrays = {task.name: data.arrays(task, logits[task.name]) for task in data.tasks}
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        labels = {task.name: arrays[task.name].label_ids for task in data.labelled}
        return PredictionOutput({name: own.predictions for name, own in arrays.items()}, labels, metrics)

    def _score(self, data: EvaluationSet, prefix: str) -> tuple[dict[str, Tensor], dict[str, float]]:
        start = time.time()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        size, smoothing = self.args.per_device_eval_batch_size, self.args.label_smoothing_factor
        with self.accelerator.autocast():
            logits = data.logits(self.model, self._team, size)
            spread = partial(spread_over, self._team)
            scores = data.scores(self.model, logits, label_smoothing=smoothing, batch_size=size, spread=spread)
        functions = task_data.by_task("compute_metrics", self.compute_metrics, self.tasks)
        for task in (task for task in data.labelled if task.name in functions):
            own = functions[task.name](data.arrays(task, logits[task.name], self.preprocess_logits_for_metrics))
            scores.update({f"{task.name}_{name}": float(value) for name, value in own.items()})
        if self.args.prediction_loss_only:
            scores = {name: value for name, value in scores.items() if name.endswith(("loss", "score"))}
        metrics = {f"{prefix}_{name}": value for name, value in scores.items()}
        return logits, metrics | speed_metrics(prefix, start, num_samples=data.rows)

    def _holdout_scores(self) -> dict[str, float]:
        found = {}
        for name, rows in self._trusted.withheld.items():
            scores = with_standard_errors(len(rows), self._holdout_scorer(name, rows))
            found.update({f"holdout_{key}": value for key, value in scores.items()})
        if found:
            self.log(dict(found))
        return found

    def _holdout_scorer(self, name: str, withheld: Any) -> Callable[[Any], dict[str, float]]:
        """A function from row numbers to the scores of those withheld rows."""
        if self._stock_script:
            logits, labels, _ = super().predict(withheld, metric_key_prefix="holdout")
            return lambda rows: self.compute_metrics(EvalPrediction(logits[rows], labels[rows]))  # type: ignore[misc,index]

        self._evaluation_set({name: withheld}, "trusted_dataset")  # reports cut rows once, not for every resample

        def scores(rows: Any) -> dict[str, float]:
            _, found = self._score(
                self._evaluation_set({name: withheld.select(rows)}, "trusted_dataset", quiet=True), ""
            )
            return {key[1:]: value for key, value in found.items() if key.startswith(f"_{name}_")}

        return scores


def _refuse_generation_options(options: dict[str, Any]) -> None:
    if options:
        raise UserError(f"Only a stock script takes {min(options)}. Tasks generate greedily, up to their max_length.")
