"""What earlier releases wrote still opens, and gives what it gave them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import hf_mtl
from hf_mtl import MultiTaskModel, UserError
from hf_mtl.sampling.draw_log import read_draws
from tests import toys
from tests.storage import earlier_run
from tests.storage.test_damage import zero

RELEASES = Path(__file__).with_name("earlier_releases")


@pytest.fixture(params=["0.1.0", "0.2.0"])
def earlier(request, tmp_path):
    return shutil.copytree(RELEASES / request.param, tmp_path / "run")


def weights(folder):
    """But for the keys' bias: its gradient is only rounding, which Adam makes into steps."""
    state = MultiTaskModel.from_pretrained(folder).state_dict()
    return {name: tensor for name, tensor in state.items() if not name.endswith("key.bias")}


def test_a_model_gives_the_same_answers(earlier):
    expected = json.loads((earlier / "answers.json").read_text())
    for answers, noted in zip(hf_mtl.pipeline(earlier, device="cpu")(earlier_run.TEXTS), expected, strict=True):
        assert answers == {task: pytest.approx(answer, abs=1e-5) for task, answer in noted.items()}


def test_a_checkpoint_resumes_to_the_unbroken_runs_weights(earlier):
    expected, draws = weights(earlier), read_draws(earlier)
    trainer = earlier_run.trainer(earlier)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()
    torch.testing.assert_close(weights(earlier), expected)
    assert [draw[:3] for draw in read_draws(earlier)] == [draw[:3] for draw in draws]


def test_a_damaged_checkpoint_is_named(earlier):
    zero(earlier / "checkpoint-2" / "optimizer.pt")
    with pytest.raises(UserError, match=r"optimizer\.pt"):
        earlier_run.trainer(earlier).train(resume_from_checkpoint=True)


def test_a_run_is_reported_and_replaced_only_on_request(earlier):
    assert hf_mtl.report(earlier) == earlier / "report.html"
    trainer = toys.trainer(earlier, toys.four_tasks()[1:2], max_steps=1)
    with pytest.raises(UserError, match="already holds a run"):
        trainer.train()
    trainer.args.overwrite_output_dir = True
    trainer.train()
    trainer.save_model()
    trainer.save_model(fresh := earlier.with_name("fresh"))
    assert {path.name for path in earlier.iterdir()} == {"answers.json", *(path.name for path in fresh.iterdir())}
