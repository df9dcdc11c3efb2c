import numpy as np
import pytest
import torch
from datasets import Dataset
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hf_mtl import Task
from hf_mtl.analysis.audit import audit
from tests import layouts, toys


def test_evidence_equals_stock_losses_and_token_gradients(tmp_path):
    folder = layouts.checkpoint(tmp_path, "t5")
    rows, trusted = layouts.rows("pairs", 10), layouts.rows("pairs", 9, seed=1)
    rows[3]["target"] = None
    still = toys.arguments(tmp_path / "run", learning_rate=0.0, max_steps=1)
    found = audit(rows, str(folder), trusted=trusted, task=Task("pairs", kind="seq2seq"), args=still)
    stock, words = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def losses(row):
        batch = words(row["source"], text_target=row["target"], return_tensors="pt", return_token_type_ids=False)
        return torch.nn.functional.cross_entropy(stock(**batch).logits[0], batch["labels"][0], reduction="none")

    def gradient(loss):
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, stock.parameters(), retain_graph=True)])

    direction = gradient(torch.cat(list(map(losses, trusted))).mean())
    for row in (0, 9):
        row_losses = losses(rows[row])
        opposed = np.mean([(gradient(loss) @ direction).item() <= 0 for loss in row_losses])
        assert found.evidence["loss"][row] == pytest.approx(row_losses.mean().item(), rel=1e-4)
        assert found.rows.sort("row")[row]["opposed"] == pytest.approx(opposed, abs=1e-6)
    assert (found.rows[-1]["row"], found.rows[-1]["suspicion"]) == (3, None)


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "causal_lm"), ("bert", "multiple_choice")])
def test_wrong_answers_come_first(tmp_path, family, kind):
    wrong = np.arange(60) % 10 == 0
    places = [(row + int(slip)) % 3 for row, slip in enumerate(wrong)]
    columns = {"text": toys.ANIMALS[:3] * 20, "label": [toys.MOODS[place] for place in places]}
    if kind == "multiple_choice":
        columns |= {"choices": [toys.MOODS] * 60, "label": places}
    model, args = str(layouts.checkpoint(tmp_path, family)), toys.arguments(tmp_path / "run", max_steps=60)
    found = audit(Dataset.from_dict(columns), model, task=Task("task", kind=kind, label="label"), args=args)
    assert roc_auc_score(wrong[list(found.rows["row"])], list(found.rows["suspicion"])) > 0.95
