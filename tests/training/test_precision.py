"""Mixed precision, activation checkpointing and frozen layers, all on the one-pass path."""

import pytest
import torch
from accelerate.state import AcceleratorState

from tests import toys
from tests.devices import scenarios
from tests.devices.simulating import with_scaler

METHODS = scenarios.METHODS | scenarios.STAGED


@pytest.fixture(autouse=True)
def one_pass(caplog):
    with caplog.at_level("INFO", "hf_mtl"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert any("Fast path" in message for message in messages)
    assert not any("Slower" in message for message in messages)


def update(folder, scale=None, half=False, **settings):
    trainer = scenarios.build(folder, scenarios.LAYOUTS["one"], max_steps=2, **settings)
    found = scenarios.outcome(with_scaler(trainer, scale, half=half) if scale else trainer)
    assert "skipped_steps" not in found["log"][-1]
    return found["weights"] - found["start"]


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.every_third
def test_no_setting_changes_a_methods_update(tmp_path, name):
    plain = update(tmp_path, scale=1.0, **METHODS[name])
    assert toys.relative_error(update(tmp_path, 1024.0, activation_checkpointing=True, **METHODS[name]), plain) < 1e-5
    for settings, tolerance in (({"scale": 1024.0, "half": True}, 0.03), ({"bf16": True}, 0.2)):
        assert 1e-5 < toys.relative_error(update(tmp_path, **settings, **METHODS[name]), plain) < tolerance


@pytest.mark.parametrize("name", METHODS)
def test_frozen_layers_stay_and_the_rest_learns(tmp_path, name):
    trainer = scenarios.build(
        tmp_path, scenarios.LAYOUTS["one"], frozen=True, activation_checkpointing=True, **METHODS[name]
    )
    before = {parameter: parameter.clone() for parameter in trainer.model.backbone.encoder.parameters()}
    trainer.train()
    weights = [(p, old) for p, old in before.items() if p.dim() == 2]
    assert all(torch.equal(p, old) != p.requires_grad for p, old in weights)


def test_a_scaler_changes_nothing(tmp_path):
    plain, scaled = (update(tmp_path, scale, **scenarios.STATEFUL) for scale in (None, 1024.0))
    assert toys.relative_error(scaled, plain) < 1e-5


def test_checkpointing_replays_the_same_dropout(tmp_path):
    plain, again = (
        update(tmp_path, dropout=0.2, activation_checkpointing=on, **METHODS["mgda"]) for on in (False, True)
    )
    assert toys.relative_error(again, plain) < 1e-5


def test_a_real_overflow_lowers_the_scale_until_steps_apply(tmp_path):
    trainer = scenarios.build(tmp_path, scenarios.LAYOUTS["one"], max_steps=12, **scenarios.STATEFUL)
    found = scenarios.outcome(with_scaler(trainer, 2.0**22, half=True))
    skipped = found["log"][-1]["skipped_steps"]
    assert 0 < skipped < 12 and trainer.accelerator.scaler.get_scale() == 2.0 ** (22 - skipped)
    assert found["weights"].isfinite().all() and not torch.equal(found["weights"], found["start"])
