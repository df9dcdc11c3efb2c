"""Every private name of transformers and TRL that this package uses. tests/test_compat.py checks each of them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, Trainer, TrainingArguments

JSON_ARGUMENTS: list[str] = TrainingArguments._VALID_DICT_FIELDS  # parsed as JSON when given as text
TRAIN_SAMPLER_HOOK = "_get_train_sampler"


class TrainerHooks(Trainer):
    """Turns the private methods of `Trainer` that must be overridden into the hooks declared first."""

    def preparing_model(self) -> AbstractContextManager[None]:
        """Surrounds the creation of the optimiser, and accelerate's wrapping of the model."""
        raise NotImplementedError

    def clip_gradients(self) -> Tensor | None:
        """Returns the norm before clipping, or None to leave the work to `Trainer`."""
        raise NotImplementedError

    def stop_if_interrupted(self, folder: Path) -> None:
        """Follows a step's logging, evaluation and checkpoint. `folder` is where checkpoints go."""
        raise NotImplementedError

    def save_checkpoint(self, folder: Path) -> None:
        raise NotImplementedError

    def load_weights(self, checkpoint: Path) -> None:
        raise NotImplementedError

    def load_optimizer(self, checkpoint: Path) -> None:
        raise NotImplementedError

    def load_best_weights(self) -> None:
        raise NotImplementedError

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        with self.preparing_model():
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        norm = self.clip_gradients()
        return super()._clip_grad_norm(model) if norm is None else norm

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        self.stop_if_interrupted(trial_folder(self, trial))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.save_checkpoint(trial_folder(self, trial))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.load_weights(Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.load_optimizer(Path(checkpoint))

    def _load_best_model(self) -> None:
        self.load_best_weights()


def trial_folder(trainer: Trainer, trial: Any) -> Path:
    """`output_dir`, or within it the folder of a hyperparameter search's trial."""
    return Path(trainer._get_output_dir(trial))


def save_stock_model(trainer: Trainer, folder: Path, state_dict: dict[str, Tensor]) -> None:
    """With its tokenizer and the pickled arguments."""
    trainer._save(str(folder), state_dict)


def save_scaler_and_rng(trainer: Trainer, checkpoint: Path) -> None:
    trainer._save_scaler(str(checkpoint))
    trainer._save_rng_state(str(checkpoint))


def without_unused_columns(trainer: Trainer, dataset: Any) -> tuple[Any, Any]:
    """A dataset and the trainer's collator, which together give only what the model takes."""
    if hasattr(dataset, "column_names"):
        return trainer._remove_unused_columns(dataset, description="training"), trainer.data_collator
    return dataset, trainer._get_collator_with_removed_columns(trainer.data_collator, description="training")


def to_device(trainer: Trainer, inputs: dict[str, Any]) -> dict[str, Any]:
    return trainer._prepare_inputs(inputs)


def count_labels(trainer: Trainer, batches: list[Any]) -> Tensor | None:
    """`num_items_in_batch` of these batches and the other ranks'."""
    return trainer._get_num_items_in_batch(batches, trainer.args.device)


def prepare_sft_dataset(trainer: Any, dataset: Any, name: str) -> Any:
    """As `SFTTrainer` prepares its own training data."""
    trainer._reject_skip_prepare_without_labels({name: dataset}, trainer.data_collator)
    if trainer._skip_prepare_dataset:
        return dataset
    args = trainer.args
    return trainer._prepare_dataset(
        dataset, trainer.processing_class, args, args.packing, trainer._formatting_func, name
    )


def detach_sft_metrics(trainer: Any) -> None:
    """`SFTTrainer.compute_loss` adds to them for the log. From now on it adds to a copy."""
    trainer._metrics = copy.deepcopy(trainer._metrics)


def use_one_gpu(args: TrainingArguments) -> None:
    args._n_gpu = 1


def layer_classes(model: nn.Module) -> Iterator[str]:
    """The names of the classes that transformers keeps whole on one device."""
    return (name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ())


def has_custom_loss_function(model: nn.Module) -> bool:
    return hasattr(model, "_loss_function")


def is_fsdp_managed(model: nn.Module) -> bool:
    return getattr(model, "_is_fsdp_managed_module", False)


def auto_classes(auto_model: Any) -> Mapping[type, Any]:
    """The model class that an `AutoModelFor…` picks for each class of config."""
    return auto_model._model_mapping


def init_weights(model: PreTrainedModel, module: nn.Module) -> None:
    """Initialise one of the model's modules, without its children."""
    model._init_weights(module)


def prefers_eager_attention(model: PreTrainedModel) -> bool:
    """Whether it uses eager attention although it could use SDPA."""
    return model.config._attn_implementation == "eager" and model._supports_sdpa


@contextmanager
def using_attention(config: PreTrainedConfig, implementation: str) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = before


def t5_distance_classes(attention: Any, *, bidirectional: bool) -> Callable[[Tensor], Tensor]:
    """From key positions minus query positions to rows of a `T5Attention`'s table of biases."""
    return partial(
        attention._relative_position_bucket,
        bidirectional=bidirectional,
        num_buckets=attention.relative_attention_num_buckets,
        max_distance=attention.relative_attention_max_distance,
    )
