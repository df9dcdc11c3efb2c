import json
import sys

import pytest
import torch
from pytest import approx

from hf_mtl.errors import UserError
from hf_mtl.methods import StepTasks, gradient_method
from tests.methods.problems import tasks

aggregation = pytest.importorskip("torchjd.aggregation")
JACOBIAN = torch.randn(5, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
GRAM, TASKS = JACOBIAN @ JACOBIAN.T, tasks("ppppp")
AGGREGATORS = [
    *[(name, {}) for name in ("UPGrad", "DualProj", "MGDA", "AlignedMTL", "IMTLG", "PCGrad", "Mean", "Sum", "Random")],
    ("FairGrad", {"alpha": 1.0}),
    ("Krum", {"n_byzantine": 1}),
    ("UPGrad", {"pref_vector": [1, 2, 3, 4, 5]}),
    ("Constant", {"weights": [1, 2, 3, 4, 5]}),
]


def checked(name, present=TASKS, **options):
    method = gradient_method({"name": f"torchjd:{name}", **options})
    method.check(present)
    return method


@pytest.mark.parametrize("name, options", AGGREGATORS)
def test_matches_the_aggregator_on_the_jacobian(name, options):
    arguments = {key: JACOBIAN.new_tensor(v) if isinstance(v, list) else v for key, v in options.items()}
    torch.manual_seed(1)  # the method's seed for its first step
    expected = getattr(aggregation, name)(**arguments)(JACOBIAN)
    torch.testing.assert_close(checked(name, **options).weigh(GRAM, TASKS) @ JACOBIAN, expected)


@pytest.mark.filterwarnings("ignore:Steps with under")
@pytest.mark.parametrize("name, options", AGGREGATORS)
@pytest.mark.parametrize("gradients", [[[1.0]], [[0.0], [0.0]], [[1.0], [0.0]], [[1.0], [-1.0]], [[1.0], [1.0]]])
def test_degenerate_steps_stay_finite(name, options, gradients):
    jacobian = JACOBIAN.new_tensor(gradients)
    weights = checked(name, **options).weigh(jacobian @ jacobian.T, tasks("p" * len(gradients)))
    assert weights.shape == (len(gradients),) and weights.isfinite().all()


@pytest.mark.parametrize("name", ["PCGrad", "Random"])
def test_randomness_comes_from_the_saved_state_alone(name):
    method, resumed = checked(name), checked(name)
    first = method.weigh(GRAM, TASKS)
    resumed.load_state_dict(json.loads(json.dumps(method.state_dict())))
    second = method.weigh(GRAM, TASKS)
    state = torch.manual_seed(123).get_state()
    assert torch.equal(resumed.weigh(GRAM, TASKS), second) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_lists_follow_the_tasks_that_are_present():
    present = StepTasks(("t1", "t4"), (True, True), (1, 1))
    assert checked("Constant", weights=[1, 2, 3, 4, 5]).weigh(GRAM[:2, :2], present).tolist() == [2, 5]


def test_krum_averages_a_step_with_too_few_tasks():
    with pytest.warns(UserWarning, match="under 4 tasks"):
        assert checked("Krum", n_byzantine=1).weigh(GRAM[:2, :2], tasks("pp")).tolist() == approx([0.5, 0.5])


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("UpGrad", {}, "Did you mean 'UPGrad'"),
        ("GradDrop", {}, "whole Jacobian"),
        ("GradVac", {}, "keeps state"),
        ("UPGrad", {"colour": 1}, "colour"),
        ("UPGrad", {"pref_vector": [1, 2]}, "one number for each"),
        ("Krum", {}, "n_byzantine"),
        ("Krum", {"n_byzantine": 3}, "at least 6"),
        ("UPGrad", {"present": tasks("pp", [1, 2])}, "has weight 2"),
        ("UPGrad", {"present": tasks("p")}, "only 't0'"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(UserError, match=message):
        checked(name, **options)


def test_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchjd", None)
    with pytest.raises(UserError, match=r'pip install "\.\[torchjd\]"'):
        gradient_method("torchjd:UPGrad")
