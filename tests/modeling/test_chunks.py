"""A language model's loss in chunks, against the same loss from all logits at once."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from hf_mtl.modeling import chunks
from tests import toys
from tests.modeling import test_kinds

LORA = {"peft_config": {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}}
MASKING = {"noise_method": "masking", "trusted_finish": "none"}


def one_step(folder, family, names, **settings):
    """The update, the losses, and the most tokens whose logits were computed at once."""
    trainer = test_kinds.build(folder, family, names, 6, max_steps=1, gradient_method="unit_norm", **settings)
    seen, counts = toys.Gradients(trainer), []

    def count(head, inputs, logits):
        counts.extend([len(logits)] * head.training)

    trainer.model.head(names[0]).register_forward_hook(count)
    trainer.train()
    return torch.cat([own.flatten() for own in seen.updates[0].values()]), seen.step.result.losses, max(counts)


@pytest.mark.parametrize(
    ("family", "names", "settings"),
    [
        ("llama", ["plain", "reply"], {"label_smoothing_factor": 0.1}),  # a tied head, so computed again in backward
        ("llama", ["plain", "reply"], {"given": LORA}),  # a frozen head, whose gradient is taken at once
        (
            "gpt2",
            ["reply", "plain"],
            {"given": {"trusted_dataset": {"reply": test_kinds.data("reply", 4, 7)}}, **MASKING},
        ),
    ],
)
def test_chunks_give_the_same_step(tmp_path, monkeypatch, family, names, settings):
    expected, losses, whole = one_step(tmp_path / "whole", family, names, **settings)
    monkeypatch.setattr(chunks, "MOST_LOGITS", 1)
    monkeypatch.setattr(chunks, "_TOKEN_STEP", 16)
    found, chunked_losses, most = one_step(tmp_path / "chunks", family, names, **settings)
    assert most == 16 < whole / 2
    assert chunked_losses == pytest.approx(losses, rel=1e-6)
    assert toys.relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("frozen", [False, True])
def test_no_chunks_logits_outlive_it(frozen):
    torch.manual_seed(0)
    features, weight, logits = torch.randn(10, 4, requires_grad=True), torch.randn(4, 50), []
    targets, scales = torch.randint(50, (10,)), torch.rand(10)

    def losses(tokens, features):
        own = features @ weight
        logits.append(StorageWeakRef(own.untyped_storage()))
        return own.logsumexp(1) - own.gather(1, targets[tokens, None])[:, 0]

    found = chunks.chunked_losses(losses, features, 4, frozen=frozen)
    expected = losses(slice(None), features)
    assert [own.expired() for own in logits] == [True, True, True, False]
    assert torch.allclose(*(torch.autograd.grad(own @ scales, features)[0] for own in (found, expected)), atol=1e-6)
