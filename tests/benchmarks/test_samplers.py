import pytest

from benchmarks import samplers
from tests import toys


@pytest.mark.parametrize(
    ("sampler", "plans"),
    [("exp3", [{"task2": 1}, *[{"task0": 1}] * 3]), ("flad", [{"task0": 1, "task2": 1}, {"task0": 1, "task1": 1}])],
)
def test_a_learning_sampler_and_proportional_train_on_the_same_batches(sampler, plans, moods, tmp_path):
    def trained(name):
        arguments = {**moods.arguments(str(tmp_path / name)), "optim": "sgd", "learning_rate": 0.1}
        trainer = samplers.build(plans, name, moods, arguments)
        trainer.train()
        return trainer

    learning, plain = trained(sampler), trained("proportional")
    assert toys.relative_error(toys.weights(learning.model), toys.weights(plain.model)) < 1e-5
    assert len(set(learning.run.methods.planner.probabilities().values())) > 1  # it did its work
