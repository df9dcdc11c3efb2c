"""Find out on dummy rows how a model may be batched, and whether it can be trained at all.

The right answer to a row is always the stock model's answer to that row alone.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig

from ..batching.packing import PackedBatch, TaskInputs
from ..batching.rows import Rows, positions
from ..gradients.shards import reshard
from ..tasks import Task
from ..tasks.base import ABSENT
from .attention import LONG
from .heads import cannot_serve, refusing
from .network import MultiTaskNetwork
from .padded import Padding, padded_inputs, token_states
from .quantization import is_full_precision

# Settings from whose number of tokens on a model may compute something else.
_THRESHOLDS = re.compile("window|chunk|block_size|capacity|topk")
_GENERATION_IDS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")


def cache_key(task: Task) -> tuple[Any, ...]:
    """One probe speaks for all tasks with equal keys."""
    return task.spec.auto_model, task.spec.reads, task.max_length, task.covariance_alignment


def cached[T](model: MultiTaskNetwork, key: Any, find: Callable[[], T]) -> T:
    if key not in model.probed:
        model.probed[key] = find()
    return model.probed[key]


def distinct_tasks(model: MultiTaskNetwork) -> list[Task]:
    return list({cache_key(task): task for task in model.tasks}.values())


def longest(model: MultiTaskNetwork, task: Task) -> int:
    """A length past every threshold that the task's rows can pass."""
    config, limit = model.config.get_text_config(), task.max_length or 2**31
    limit = min(limit, max(getattr(config, "max_position_embeddings", None) or 0, 0) or limit)
    sizes = [size for name, size in config.to_dict().items() if _THRESHOLDS.search(name)]
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    sizes += [getattr(layer, "sliding_window", None) for layer in layers]  # may be a property
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        sizes.append(rope.get("original_max_position_embeddings"))
    limits = (size + 11 for size in sizes if isinstance(size, int) and size < min(limit, task.max_length or 4096))
    return min(max([LONG, *limits]), limit)


def dummy_rows(model: MultiTaskNetwork, task: Task, lengths: Sequence[int], seed: int = 0) -> Rows:
    """A row of about each length: random tokens among the tokenizer's special ones. Its last tokens are units."""
    config, tokenizer, random = model.config.get_text_config(), model.tokenizer, np.random.default_rng(seed)
    if tokenizer is None or task.text == "input_ids":
        end = np.ravel(getattr(config, "eos_token_id", None) or [])[: int(config.is_encoder_decoder)].tolist()
        frame = {"input_ids": [0, 0, *end], "special_tokens_mask": [0, 0] + [1] * len(end)}
        special = [getattr(config, "pad_token_id", None) or 0, *end]
        if getattr(config, "type_vocab_size", 0):
            frame["token_type_ids"] = [0] + [min(config.type_vocab_size - 1, 1)] * (1 + len(end))
    else:
        pair = "a" if task.text_pair and not task.spec.language_model else None
        frame, special = tokenizer("a", pair, return_special_tokens_mask=True), tokenizer.all_special_ids
    if task.spec.language_model and not task.spec.masks_tokens:
        frame.pop("token_type_ids", None)
    # Not only the first ids: those are often untrained, and a text of them can magnify rounding a thousandfold.
    vocab_size = getattr(config, "vocab_size", None) or len(tokenizer or ())
    ordinary = np.setdiff1d(random.integers(2, vocab_size, 1000), np.array(special))
    is_word = np.array(frame["special_tokens_mask"]) == 0
    together = 2 if task.spec.has_target_sequence else 1
    sizes = np.maximum(np.repeat(lengths, together) - np.tile(np.arange(together), len(lengths)), len(is_word))
    first = np.arange(len(is_word)) == is_word.argmax()
    places = np.concatenate([np.arange(len(first)).repeat(1 + first * (size - len(first))) for size in sizes])
    ids = np.where(is_word[places], random.choice(ordinary, len(places)), np.array(frame["input_ids"])[places])
    types = np.array(frame["token_type_ids"])[places] if "token_type_ids" in frame else ids[:0]
    counts = np.minimum(sizes[together - 1 :: together], 8)
    words = np.repeat(sizes.reshape(-1, together).sum(1) - counts, counts) + positions(counts)
    if task.spec.reads == "tokens":
        words, counts = np.zeros_like(counts), np.ones_like(counts)
    return Rows(np.full(len(lengths), -1), ids, types, sizes, np.full(len(lengths), together), words, counts, {})


@contextmanager
def probing(model: MultiTaskNetwork) -> Iterator[None]:
    """Evaluation mode at the weights' precision. What the dummy rows change in the modules is undone."""
    states = [(module, dict(vars(module)), dict(module._modules), dict(module._buffers)) for module in model.modules()]
    try:
        with torch.random.fork_rng([]), torch.autocast(model.device.type, enabled=False):
            model.eval()
            yield
    finally:
        reshard(model)
        for module, attributes, children, buffers in states:
            vars(module).update(attributes)
            module._modules.update(children)
            module._buffers.update(buffers)


def _tolerance(model: MultiTaskNetwork) -> float:
    # FSDP may gather float32 shards in half precision.
    if model.is_sharded or not is_full_precision(model.backbone):
        return 5e-2
    return 1e-4 if model.device.type == "cpu" else 5e-3  # an accelerator may round float32 products to 10 bits


def _agree(model: MultiTaskNetwork, found: Tensor, expected: Tensor) -> bool:
    found, expected = found.float(), expected.float()
    return bool((found - expected).norm() <= _tolerance(model) * expected[expected != ABSENT].norm() + 1e-6)


def _logits(model: MultiTaskNetwork, task: Task, rows: Rows, padding: Padding = Padding.ALONE) -> Tensor:
    return model(PackedBatch([TaskInputs(rows, (task.name,))]), padding=padding)[0].logits


def _logits_and_states(model: MultiTaskNetwork, task: Task, rows: Rows, padding: Padding) -> list[Tensor]:
    """A new head may hardly show what the backbone does to the last tokens of the short row, so these are added."""
    backbone, states = model.backbone, []
    encoder = backbone.get_encoder() if backbone.config.is_encoder_decoder else backbone
    with encoder.register_forward_hook(lambda module, inputs, output: states.append(output[0])):
        logits = _logits(model, task, rows, padding)
    return [logits, token_states(states, backbone, rows, task, padding)[-2:]] if states else [logits]


@torch.no_grad()
def exact_padding(model: MultiTaskNetwork, task: Task, choices: Sequence[Padding] = tuple(Padding)) -> Padding:
    """The first of the choices with which rows get the answers that they get alone."""
    rows, expected = dummy_rows(model, task, [longest(model, task)] * 2 + [7, 6]), None
    with probing(model):
        for padding in choices:
            if padding is Padding.ALONE or (padding is Padding.LEFT and task.spec.has_target_sequence):
                continue
            try:
                expected = expected or _logits_and_states(model, task, rows, Padding.ALONE)
                found = _logits_and_states(model, task, rows, padding)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # such as a head that takes no batch without a padding token
                continue
            if all(_agree(model, *pair) for pair in zip(found, expected, strict=True)):
                return padding
    return Padding.ALONE


@torch.no_grad()
def packs_exactly(model: MultiTaskNetwork) -> bool:
    """Whether a packed pass gives the answers of the stock models."""
    tasks = distinct_tasks(model)
    parts = [TaskInputs(dummy_rows(model, task, [longest(model, task), 6]), (task.name,)) for task in tasks]
    with probing(model):
        try:
            expected = model(PackedBatch(parts), padding=Padding.ALONE)
            with model.packing():
                found = model(PackedBatch(parts))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False
    return all(_agree(model, ours.logits, stock.logits) for ours, stock in zip(found, expected, strict=True))


def generates_in_batches(model: MultiTaskNetwork, task: Task) -> bool:
    """Whether `generate` answers a padded prompt as it does that prompt alone."""
    return cached(model, ("generating", cache_key(task)), lambda: _generates_in_batches(model, task))


@torch.no_grad()
def _generates_in_batches(model: MultiTaskNetwork, task: Task) -> bool:
    rows = dummy_rows(model, task, [longest(model, task) - 2, 6])
    sequences = np.arange(len(rows.lengths))
    token = [int(rows.input_ids[1])]  # forced, or rounding could send the two down different paths

    def logits(prompts: np.ndarray) -> Tensor:
        inputs = padded_inputs(rows.only(prompts), model.backbone, left=not task.spec.has_target_sequence)
        stock = model.head(task.name).with_backbone()
        ids = {name: getattr(stock.generation_config, name) for name in _GENERATION_IDS}
        stock.generation_config = GenerationConfig(**ids, use_cache=True, max_new_tokens=2)
        kept = {"output_logits": True, "return_dict_in_generate": True}
        output = stock.generate(**inputs, **kept, prefix_allowed_tokens_fn=lambda *_: token)
        return torch.stack(output.logits)[:, -1]

    with probing(model):
        with refusing(task, model.config, "generating"):
            expected = logits(sequences == rows.first_sequences[-1])
        try:
            return _agree(model, logits(np.isin(sequences, rows.first_sequences)), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False


@torch.no_grad()
def require_sound(model: MultiTaskNetwork, task: Task) -> None:
    """Refuse a model that would crash on the task, or learn something else than it."""
    rows = dummy_rows(model, task, [8])
    with probing(model):
        _logits(model, task, dummy_rows(model, task, [0]))
        logits = _logits(model, task, rows)
        if logits.isfinite().all() and not _agree(model, _logits(model, task, rows), logits):
            raise cannot_serve(task, model.config, "it answers one row in different ways")
        if task.spec.language_model and not task.spec.masks_tokens and task.text != "input_ids":
            _require_causal(model, task, rows, logits)
            _require_plain_loss(model, task, rows)
            if not model.is_sharded:
                generates_in_batches(model, task)  # which refuses a model that cannot generate


def _require_causal(model: MultiTaskNetwork, task: Task, rows: Rows, logits: Tensor) -> None:
    ids, changed = rows.input_ids.copy(), len(logits) // 2
    place = rows.word_tokens[changed]
    ids[place] = ids[place - 1] if ids[place - 1] != ids[place] else ids[place + 1]
    earlier = changed + task.spec.has_target_sequence  # a target is shifted
    found = _logits(model, task, replace(rows, input_ids=ids))
    if logits.isfinite().all() and not _agree(model, found[:earlier], logits[:earlier]):
        raise cannot_serve(task, model.config, "its tokens see the later ones that they are to predict")


def _require_plain_loss(model: MultiTaskNetwork, task: Task, rows: Rows) -> None:
    """A router's loss and the like belong to a batch, so they cannot be split by row or task."""
    terms: list[Any] = []

    def keep(module: Any, inputs: Any, output: Any) -> None:
        terms.extend(value for name, value in output.items() if name.endswith("aux_loss"))

    with model.head(task.name).stock.register_forward_hook(keep):
        _logits(model, task, rows)
    if any(torch.as_tensor(term).any() for term in terms) or not (
        model.is_sharded or _is_cross_entropy(model, task, rows)
    ):
        raise cannot_serve(
            task,
            model.config,
            "its loss has a further term, such as a router's, which tasks would leave out",
            "Turn the term off in its config or model_init_kwargs (for a router, output_router_logits: false), or "
            "train the stock model on one tokenised dataset.",
        )


def _is_cross_entropy(model: MultiTaskNetwork, task: Task, rows: Rows) -> bool:
    ids = [piece[None].to(model.device) for piece in torch.from_numpy(rows.input_ids).split(rows.lengths.tolist())]
    with refusing(task, model.config, "computing its loss"):
        output = model.head(task.name).with_backbone()(
            input_ids=ids[0], labels=ids[-1], use_cache=False, return_dict=True
        )
    logits, labels = output.logits[0].float(), ids[-1][0]
    # Some decoders shift their labels, and others leave that to the caller.
    losses = functional.cross_entropy(logits, labels), functional.cross_entropy(logits[:-1], labels[1:])
    return not output.loss.isfinite() or any(_agree(model, output.loss, loss) for loss in losses)
