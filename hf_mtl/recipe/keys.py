"""The keys that a recipe may have. They are listed, since importing the classes would delay a typo's message."""

import dataclasses
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from ..errors import unknown
lazy from ..config import MultiTaskConfig

SPLITS = ("train", "validation", "test", "trusted", "unlabeled")

_CONFIG_FIELDS = """
    output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
    lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
    optim_target_modules gradient_accumulation_steps average_tokens_across_devices max_grad_norm
    label_smoothing_factor bf16 fp16 bf16_full_eval fp16_full_eval tf32 activation_checkpointing
    activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs torch_compile
    torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache neftune_noise_alpha
    torch_empty_cache_steps auto_find_batch_size logging_strategy logging_steps logging_first_step log_on_each_node
    logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm report_to run_name
    project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
    per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches eval_use_gather_object
    eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model save_strategy save_steps
    save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id
    hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
    ignore_data_skip restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu
    accelerator_config parallelism_config dataloader_drop_last dataloader_num_workers dataloader_pin_memory
    dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
    remove_unused_columns label_names train_sampling_strategy length_column_name ddp_find_unused_parameters
    ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed
    debug skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank max_length
    model_init_kwargs bottleneck pooling head_init head_learning_rate_factor tune_thresholds overwrite_output_dir
    sampler loss_scaling gradient_method noise_method trusted_finish trusted_holdout tuning_free_l2
    static_shapes cuda_graphs streaming
"""
_TASK_FIELDS = """
    name kind text text_pair label role weight metric labels class_weights batch_size max_length noise_method
    clean_validation label_format question prefix covariance_alignment prompt_format pooling votes annotator row_weight
    streaming
"""


def setting_keys(given: Iterable[Any] = ()) -> list[str]:
    """A `given` key that is like none of them is also looked up, since a later transformers may have added it."""
    keys = [*_CONFIG_FIELDS.split(), "model_name_or_path", "validation_share", "peft_config"]
    if any(key != "tasks" and key not in keys and not get_close_matches(str(key), keys, 1, 0.8) for key in given):
        keys += [field.name for field in dataclasses.fields(MultiTaskConfig) if field.name not in keys]
    return keys


def task_only_keys() -> list[str]:
    """The fields of `Task` that are not also settings of the run."""
    return [name for name in _TASK_FIELDS.split() if name not in _CONFIG_FIELDS.split()]


def task_keys() -> list[str]:
    return [*_TASK_FIELDS.split(), *SPLITS]


def unknown_keys(where: str, given: Iterable[Any], known: list[str]) -> list[str]:
    """A message for each key that is not known."""
    return [str(unknown(f"key in {where}:", key, known)) for key in [key for key in given if key not in known][:20]]
