"""The static step on a real GPU. `gradients/test_static.py` has the same checks with imitated kernels."""

import logging
from copy import copy

import pytest
import torch

from hf_mtl.step import speedups
from tests import toys
from tests.devices.simulating import After, save_and_stop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
PRECISIONS = {"float32": {}, "bf16": {"bf16": True}, "fp16": {"fp16": True}}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}  # which the fused kernels take


def trainer(folder, family="bert", dropout=0.0, **settings):
    model = toys.backbone(family, dropout, **SIZES)
    plain = {"use_cpu": False, "gradient_method": "unit_norm", "optim": "sgd", "max_steps": 6}
    return toys.trainer(folder, model=model, **plain | settings)


def update(made):
    before = toys.weights(made.model).cpu()
    engines = []
    made.add_callback(After(6, lambda *given: engines.append(copy(made.run.step.objective.engine))))
    made.train()
    return toys.weights(made.model).cpu() - before, engines[0]


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """accelerate keeps one device and precision for the whole process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["bert", "modernbert", "gpt2", "qwen2", "qwen3"])
def test_every_level_passes_its_probe_and_gives_the_plain_update(tmp_path, monkeypatch, caplog, family, precision):
    with caplog.at_level(logging.INFO, "hf_mtl"):
        found, engine = update(trainer(tmp_path / "static", family, **PRECISIONS[precision]))
    assert "without" not in caplog.text
    assert engine.recorded and not any(isinstance(recorded, str) for recorded in engine.recorded.values())
    monkeypatch.setattr(speedups, "offered", lambda device, dtype: None)
    expected, _ = update(trainer(tmp_path / "plain", family, **PRECISIONS[precision]))
    assert toys.relative_error(found, expected) < (1e-3 if precision == "float32" else 0.1)


@pytest.mark.parametrize("compiled", [False, True])
def test_replays_draw_the_dropout_of_passes_that_are_not_replayed(tmp_path, compiled):
    settings = {"dropout": 0.2, "bf16": True, "gradient_accumulation_steps": 2}
    found, engine = update(trainer(tmp_path / "graphs", **settings, torch_compile=compiled))
    assert engine.speedups.graphs and bool(engine.speedups.compiler) == compiled
    expected, _ = update(trainer(tmp_path / "eager", **settings, cuda_graphs=False))
    assert toys.relative_error(found, expected) < (0.1 if compiled else 0.01)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_graphs_do_not_change_a_run_with_masking_and_evaluation(tmp_path, checkpointing):
    given = {"trusted_dataset": {"tags": toys.sentences(6, seed=50)}}
    settings = {"dropout": 0.2, "bf16": True, "activation_checkpointing": checkpointing, "given": given}
    settings |= {"noise_method": {"name": "masking", "start": 0, "unit": "token"}, "trusted_finish": "none"}
    updates = []
    for graphs in (True, False):
        made = trainer(tmp_path / str(graphs), cuda_graphs=graphs, **settings)
        made.add_callback(After(3, lambda _, made=made: made.evaluate({"mood": toys.sentences(9, seed=70)})))
        updates.append(update(made)[0])
    assert toys.relative_error(*updates) < 0.05


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    whole, first, second = (trainer(tmp_path / name, dropout=0.2, bf16=True) for name in ("whole", "part", "part"))
    moved, _ = update(whole)
    first.add_callback(After(3, save_and_stop))
    first.train()
    second.train(resume_from_checkpoint=True)
    assert (toys.weights(second.model) - toys.weights(whole.model)).norm().item() < 0.01 * moved.norm()
