import pytest
import torch

from tests import toys


def test_cosines_are_saved_but_not_printed(tmp_path, capsys):
    settings = {"logging_strategy": "steps", "logging_steps": 2, "max_steps": 2, "sampler": "all"}
    trainer = toys.trainer(tmp_path, gradient_method="unit_norm", **settings)
    seen = toys.Gradients(trainer)
    trainer.train()
    shared = seen.step.combiner.store.shared
    pairs = [[torch.cat([own[p].flatten() for p in shared if p in own]) for own in step[:2]] for step in seen.slots]
    mean = sum(torch.cosine_similarity(*pair, dim=0).item() for pair in pairs) / 2
    entry = trainer.state.log_history[0]
    assert entry["mood/cosine/tags"] == pytest.approx(mean, abs=1e-5)
    assert sum("/cosine/" in key for key in entry) == 6
    assert "cosine" not in capsys.readouterr().out
