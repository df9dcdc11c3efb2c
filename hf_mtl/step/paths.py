"""Choose between the one-pass engine and one pass for each task."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.packing import Mark, Pack, Part
from ..data.rows import Rows, positions
from ..gradients.engine import LoopEngine, OnePassEngine, Term, Unsplittable
from ..gradients.store import GradientStore
from ..modeling.attention import LONG
from ..modeling.model import MultiTaskModel


def choose_engine(model: MultiTaskModel, obstacle: str | None = None) -> tuple[LoopEngine, str]:
    """The fastest engine that is shown to be exact for this model, and a line for the log."""
    if obstacle is None and not model.can_pack:
        obstacle = f"the one-pass path does not cover this {type(model.backbone).__name__}"
    if obstacle is None:
        try:
            engine = OnePassEngine(model)
            _probe(model, engine)
            return engine, "Fast path: packed rows, one pass for all tasks. It matched one pass per task on a probe."
        except Unsplittable as error:
            obstacle = str(error)
        finally:
            model.zero_grad()
    return LoopEngine(model), f"Slower exact path, with one padded pass per task, because {obstacle}."


def _probe(model: MultiTaskModel, engine: OnePassEngine) -> None:
    """Compare the engine with plain autograd on made-up rows, tensor by tensor."""
    names = list({(task.spec.name, task.covariance_alignment): task.name for task in model.tasks}.values())
    names = names if len(names) > 1 else [model.tasks[0].name, model.tasks[-1].name]
    longest = max((getattr(model.config, "sliding_window", None) or 0) + 11, LONG)
    limits = [min(longest, model.task(name).max_length or longest) for name in names]
    parts = [
        _made_up(model, name, min(limits[slot], 7 if slot else limits[0]), slot) for slot, name in enumerate(names)
    ]

    def forward(pack: Pack, mark: Mark) -> list[Term]:
        return [
            Term(answer.part, pack.rows(answer.part), _made_up_losses(answer.logits), answer.unit_rows)
            for answer in model(pack, mark)
        ]

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        store = GradientStore(*model.trainable(), engine.tables)
        store.begin(len(parts))
        with model.packing():
            engine.backward(partial(forward, Pack(parts)), store)
        store.finish()
        for slot, part in enumerate(parts):
            (term,) = forward(Pack([part]), lambda rows: None)
            if term.losses.requires_grad:
                term.losses.sum().backward()
                _compare(model, store.gradient(slot))
                model.zero_grad()
    finally:
        for module, training in modes.items():
            module.training = training


def _made_up(model: MultiTaskModel, name: str, longest: int, seed: int) -> Part:
    """Two rows of two sequences each, with units in the second."""
    config, lengths = model.config, np.array([longest, 3, 2, 4])
    end = getattr(config, "eos_token_id", None) if config.is_encoder_decoder else None
    padding = getattr(model.get_input_embeddings(), "padding_idx", None)  # MPNet's is not its config's
    # Not only the first ids: those are often untrained, and a text of them can magnify rounding a thousandfold.
    ordinary = np.setdiff1d(np.arange(config.vocab_size), [config.pad_token_id or 0, padding or 0, end or 0])
    ids = np.random.default_rng(seed).choice(ordinary, lengths.sum())
    if end is not None:
        ids[lengths.cumsum() - 1] = end
    types = positions(lengths) % config.type_vocab_size if getattr(config, "type_vocab_size", 0) else ids[:0]
    words = np.repeat(lengths[::2], lengths[1::2]) + positions(lengths[1::2])
    return Part(Rows(np.arange(2), ids, types, lengths, np.full(2, 2), words, lengths[1::2], {}), (name,))


def _made_up_losses(logits: Tensor) -> Tensor:
    return (logits * torch.arange(logits.numel(), device=logits.device).view_as(logits).cos()).sum(1)


def _compare(model: MultiTaskModel, split: dict[Tensor, Tensor]) -> None:
    full_precision = model.backbone.dtype in (torch.float32, torch.float64) and model.device.type == "cpu"
    tolerance = 1e-3 if full_precision else 5e-2  # an accelerator may round float32 products to 10 bits
    plain = {
        name: (parameter, parameter.grad) for name, parameter in model.named_parameters() if parameter.grad is not None
    }
    norms = {name: gradient.norm().item() for name, (_, gradient) in plain.items()}
    floor = 0.01 * max(norms.values())  # some gradients, such as a key bias's, are nothing but rounding
    for name, (parameter, gradient) in plain.items():
        error = gradient.sub_(split[parameter]).norm().item() if parameter in split else norms[name]
        if not error <= tolerance * max(norms[name], floor):
            raise Unsplittable(f"the one-pass gradient of {name} differed from the plain one on a probe")
