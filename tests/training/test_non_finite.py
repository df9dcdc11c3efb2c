"""A step whose gradient is not finite changes nothing but the count."""

import pytest
import torch
from accelerate.state import AcceleratorState

from hf_mtl import UserError
from tests import toys
from tests.devices import scenarios
from tests.devices.simulating import After, Poison, with_scaler

ONE = scenarios.LAYOUTS["one"]


@pytest.fixture(autouse=True)
def forget_the_scaler():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("name", "scale"), [*((name, None) for name in scenarios.METHODS), ("sum", 1024.0), ("stateful", 1024.0)]
)
def test_the_step_leaves_weights_optimiser_and_methods_untouched(tmp_path, name, scale):
    settings = scenarios.METHODS.get(name, scenarios.STATEFUL)
    trainer = scenarios.build(tmp_path, ONE, **settings)
    for task in trainer.tasks:
        Poison(trainer, task.name, {1})
    seen = []

    def look(control):
        moments = [value.flatten() for own in trainer.optimizer.state.values() for value in own.values()]
        choices = trainer.run.methods
        states = repr([part.state_dict() for part in (choices.planner, choices.scaling, choices.method)])
        seen.append((torch.cat([toys.weights(trainer.model), *moments]).tolist(), states))

    for step in (1, 2, 3):
        trainer.add_callback(After(step, look))
    log = scenarios.outcome(with_scaler(trainer, scale) if scale else trainer)["log"]
    assert seen[0] == seen[1] != seen[2]
    assert [entry.get("skipped_steps", 0) for entry in log] == [0, 1, 1]


@pytest.mark.parametrize("name", ["sum", "projection"])
def test_a_run_of_them_stops_and_names_the_task(tmp_path, caplog, name):
    trainer = scenarios.build(tmp_path, ONE, max_steps=40, **scenarios.METHODS[name])
    Poison(trainer, "tags", range(1, 40))
    with pytest.raises(UserError, match="gradient of 'tags' was not finite in 25 steps in a row"):
        trainer.train()
    assert toys.weights(trainer.model).isfinite().all()
    assert caplog.text.count("is skipped") == 1 and "Step 2 is skipped" in caplog.text
