"""Runs the script that docs/extending.md shows."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import hf_mtl
from hf_mtl.methods import StepTasks
from tests import toys

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"


def test_the_page_trains_saves_and_reloads(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S))
    page = {}
    exec(script.replace('"google/bert_uncased_L-2_H-128_A-2"', repr(tiny_bert)), page)

    texts = ["a", "a cat", "a cat cat", "a cat cat cat"]
    counts = [answer["cats"]["label"] for answer in page["pipe"](texts)]
    assert counts == pytest.approx([0, 1, 2, 3], abs=0.5)
    assert counts == pytest.approx(
        [answer["cats"]["label"] for answer in hf_mtl.pipeline(page["trainer"].model)(texts)]
    )
    assert [answer["mood"]["label"] for answer in page["pipe"](["a good dog", "a bad dog"])] == ["good", "bad"]
    assert page["trainer"].evaluate(page["data"])["eval_cats_mae"] == pytest.approx(
        sum(abs(count - true) for true, count in enumerate(counts)) / 4, abs=1e-4
    )
    card = Path("out/README.md").read_text(encoding="utf-8")
    assert "| cap_at_median | This page |" in card and "| log_size |" in card
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1].replace('"."', '"out"'), page)
    with pytest.raises(hf_mtl.UserError, match="kinds="):
        hf_mtl.pipeline("out")

    stock = AutoModelForSequenceClassification.from_pretrained(page["pipe"].model.export("stock")["cats"])
    log_rate = stock(**page["pipe"].model.tokenizer("a cat cat", return_tensors="pt")).logits
    assert log_rate.exp().item() == pytest.approx(counts[2], rel=1e-4)

    # Lengths 1, 2 and 8: only the last is above the median.
    gram, tasks = torch.diag(torch.tensor([1.0, 4.0, 64.0])), StepTasks(("a", "b", "c"), (True,) * 3, (1.0, 3.0, 1.0))
    assert page["CapAtMedian"]().weigh(gram, tasks).tolist() == [1.0, 3.0, 0.25]

    # After one step, the drawn task's average has moved a tenth of the way from 1 to its loss.
    learning = toys.trainer(
        "adaptive",
        toys.four_tasks()[::3],
        sampler=page["HighLoss"](),
        logging_strategy="steps",
        logging_steps=1,
        max_steps=1,
    )
    learning.train()
    entry = learning.state.log_history[0]
    [(drawn, loss)] = [(key.split("/")[0], value) for key, value in entry.items() if key.endswith("/loss")]
    raised = 1.01 + 0.1 * (loss - 1)
    assert entry[f"{drawn}/probability"] == pytest.approx(raised / (raised + 1.01))
