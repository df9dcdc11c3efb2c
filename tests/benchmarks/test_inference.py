import pandas as pd
import pytest

from benchmarks import stock_predict
from benchmarks.inference import Saved
from benchmarks.one_head_peers import OneHeadWorkload
from hf_mtl.cli import main


@pytest.fixture
def saved(moods, tmp_path):
    saved = Saved(tmp_path, OneHeadWorkload(**vars(moods), kind="classification"), stock_batch_size=5)
    saved.write()
    return saved


def test_the_stock_script_writes_what_predict_does(saved):
    run, exports, texts, ours, stock = (
        str(saved.folder / name) for name in ("run", "exports", "texts.csv", "ours.csv", "stock.csv")
    )
    assert main(["predict", run, texts, "--output", ours]) == 0
    stock_predict.main(exports, texts, stock, "5")
    pd.testing.assert_frame_equal(pd.read_csv(stock), pd.read_csv(ours), atol=1e-4)


def test_the_stock_trainer_finds_our_scores(saved):
    ours, stock = (saved.trainer(ours, saved.task.rows).evaluate() for ours in (True, False))
    assert (stock["eval_loss"], stock["eval_accuracy"]) == pytest.approx((ours["eval_loss"], ours["eval_score"]), 1e-4)
