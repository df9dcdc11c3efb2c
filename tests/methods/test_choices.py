import pytest

from hf_mtl.errors import UserError
from hf_mtl.methods import gradient_method, loss_scaling
from tests.methods.problems import tasks


def test_sum_returns_the_weights_without_a_gram_matrix():
    method = gradient_method("sum")
    assert not method.needs_gram
    assert method.weigh(None, tasks("pa", [2, 0.1])).tolist() == [2, 0.1]


def test_options_reach_the_method():
    assert gradient_method({"name": "mgda", "shared_encoder": "true"}).shared_encoder is True
    assert gradient_method("mgda").shared_encoder is False


@pytest.mark.parametrize(
    "build, choice, message",
    [
        (gradient_method, "projektion", "Did you mean 'projection'"),
        (gradient_method, "UPGrad", "torchjd:<Aggregator>"),
        (gradient_method, {"name": "metabalance", "relax": 1}, "'relax'"),
        (gradient_method, {"name": "metabalance", "beta": -0.1}, "'beta'"),
        (gradient_method, {"name": "metabalance", "strategy": "D"}, "'strategy'"),
        (loss_scaling, {"name": "initial", "batches": 0}, "'batches'"),
        (loss_scaling, {"name": "power_mean", "gamma": "inf"}, "'gamma'"),
    ],
)
def test_bad_choices_are_refused(build, choice, message):
    with pytest.raises(UserError, match=message):
        build(choice)


@pytest.mark.parametrize(
    "name, unsuitable, message",
    [
        *[(name, tasks("aa"), "No primary") for name in ("sum", "projection", "metabalance", "mgda", "unit_norm")],
        *[(name, tasks("pp"), "needs an auxiliary") for name in ("projection", "metabalance")],
        *[(name, tasks("p"), "only 't0'") for name in ("mgda", "unit_norm")],
        ("mgda", tasks("pp", [1, 2]), "'t1' has weight 2"),
    ],
)
def test_unsuitable_tasks_are_refused(name, unsuitable, message):
    gradient_method(name).check(tasks("pa"))
    with pytest.raises(UserError, match=message):
        gradient_method(name).check(unsuitable)
