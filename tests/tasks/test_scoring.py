import random
import subprocess
import sys

import evaluate
import pytest
from datasets import Features, List, Value
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from sklearn.preprocessing import MultiLabelBinarizer

from hf_mtl.errors import UserError
from hf_mtl.tasks import Task, load_metrics, main_score, score

seeds = pytest.mark.parametrize("seed", range(8))


def module(feature, function):
    class Custom(evaluate.Metric):
        def _info(self):
            features = Features({"predictions": feature, "references": feature})
            return evaluate.MetricInfo(description="", citation="", features=features)

        def _compute(self, predictions, references, **options):
            return function(references, predictions, **options)

    return Custom(keep_in_memory=True)


@seeds
def test_classification_matches_scikit_learn(seed):
    rng = random.Random(seed)
    predicted, true = rng.choices("abc", k=20), rng.choices("abcxy", k=20)
    scores = score(Task("t", "classification", labels=list("dcba")), [*predicted, "a"], [*true, None])
    assert list(scores) == ["accuracy", "macro_f1"]
    assert scores["accuracy"] == pytest.approx(sklearn.accuracy_score(true, predicted))
    assert scores["macro_f1"] == pytest.approx(sklearn.f1_score(true, predicted, average="macro"))


def test_macro_f1_averages_the_classes_that_are_predicted_or_true():
    task = Task("t", "classification", labels=list("abcd"))
    # a: 2·2 / (3 + 2). b: 2·1 / (1 + 2). c is only predicted, x only true, and d neither.
    scores = score(task, list("aaabc"), list("aabbx"))
    assert scores == pytest.approx({"accuracy": 3 / 5, "macro_f1": (4 / 5 + 2 / 3 + 0 + 0) / 4})


def test_numbers_as_target_texts_are_scored_as_written():
    assert score(Task("t", "seq2seq"), ["12", "345"], [12, 345])["chrf"] == 1


@seeds
def test_multi_label_matches_scikit_learn(seed):
    rng = random.Random(seed)
    predicted, true = ([rng.sample(pool, rng.randrange(3)) for _ in range(20)] for pool in ("abc", "abcx"))
    binarise = MultiLabelBinarizer(classes=list("abcx")).fit_transform
    scores = score(Task("t", "multi_label", labels=list("abc")), [*predicted, ["a"]], [*true, None])
    assert scores == pytest.approx({"f1": sklearn.f1_score(binarise(true), binarise(predicted), average="micro")})


def test_predicted_names_are_not_read_as_a_multi_hot_vector():
    task = Task("t", "multi_label", labels=["0", "1"], label_format="multi_hot")
    assert score(task, [["0", "1"], ["1"]], [[1, 1], [0, 1]]) == {"f1": 1}


@seeds
def test_regression_matches_scipy(seed):
    rng = random.Random(seed)
    predicted, true = [rng.random() for _ in range(20)], [rng.randrange(9) / 2 for _ in range(20)]
    task = Task("t", "regression")
    expected = {"pearson": stats.pearsonr(predicted, true)[0], "spearman": stats.spearmanr(predicted, true)[0]}
    assert score(task, [*predicted, 9.0], [*map(str, true), None]) == pytest.approx(expected)
    assert score(task, [0.1] * 20, true) == {"pearson": 0, "spearman": 0}


@seeds
@pytest.mark.parametrize("positions", ["BI", "BIES"])
def test_tags_match_seqeval(seed, positions):
    rng = random.Random(seed)
    tags = ["O", *(f"{position}-{entity}" for position in positions for entity in ("x", "y-z"))]
    true = [rng.choices([*tags, "B-new", "I-new"], k=rng.randrange(1, 9)) for _ in range(40)]
    predicted = [[tag if tag in tags and rng.random() < 0.7 else rng.choice(tags) for tag in row] for row in true]
    scores = score(Task("t", "token_classification", labels=tags), [*predicted, ["B-x"]], [*true, None])
    expected = {"f1": seqeval.f1_score(true, predicted), "accuracy": seqeval.accuracy_score(true, predicted)}
    assert scores == pytest.approx(expected)


def test_plain_tags_are_scored_by_word():
    task = Task("t", "token_classification", labels=["ADJ", "INTJ", "SYM"])
    assert score(task, [["ADJ", "ADJ", "SYM", "SYM", "ADJ"]], [["ADJ", "ADJ", "SYM", "INTJ", -100]])["f1"] == 0.75


def test_no_labelled_row_gives_no_scores():
    assert score(Task("t", "regression"), [1.0], [None]) == {}


def test_named_built_in_metric_leads():
    task = Task("t", "classification", labels=["a", "b"], metric="macro_f1")
    load_metrics(task)
    scores = score(task, ["a", "a"], ["a", "b"])
    assert list(scores) == ["macro_f1", "accuracy"]
    assert main_score(task, scores) == pytest.approx(1 / 3)


def test_modules_with_options():
    recall = module(Value("int32"), lambda *rows, **options: {"recall": sklearn.recall_score(*rows, **options)})
    metrics = [{"name": recall, "average": "macro"}, {"name": recall, "average": "micro"}]
    task = Task("t", "classification", labels=list("abc"), metric=metrics)
    load_metrics(task)
    scores = score(task, list("aaac"), list("aabc"))
    assert list(scores.items())[:2] == [("recall", pytest.approx(2 / 3)), ("recall_micro", 0.75)]
    with pytest.raises(UserError, match="average"):
        load_metrics(Task("t", "classification", labels=list("abc"), metric=recall))


def test_modules_get_tags_in_the_form_that_they_declare():
    by_word = module(Value("int32"), lambda *rows: {"hits": sklearn.accuracy_score(*rows, normalize=False)})
    by_entity = module(
        List(Value("string")), lambda *rows: {"x": {}, "other": 0, "overall_f1": seqeval.f1_score(*rows)}
    )
    task = Task("t", "token_classification", labels=["O", "B-x"], metric=[by_entity, by_word])
    load_metrics(task)
    scores = score(task, [["O", "B-x", "B-x"]], [["O", "B-x", "O"]])
    assert (main_score(task, scores), scores["hits"]) == (pytest.approx(2 / 3), 2)


SCRIPT = """
import datasets
import evaluate


class Mae(evaluate.Metric):
    def _info(self):
        features = datasets.Features({name: datasets.Value("float") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"mae": sum(abs(a - b) for a, b in zip(predictions, references)) / len(references)}
"""


def test_local_script_and_its_direction(tmp_path):
    script = tmp_path / "mae.py"
    with pytest.raises(UserError, match="pearson, spearman"):
        load_metrics(Task("t", "regression", metric=str(script)))
    script.write_text(SCRIPT)
    task = Task("t", "regression", metric=str(script))
    load_metrics(task)
    scores = score(task, [1.0, 2.0], [2, 4])
    assert main_score(task, scores) == -1.5
    assert main_score(Task("t", metric={"name": str(script), "greater_is_better": True}), scores) == 1.5


def test_heavy_libraries_stay_unloaded():
    code = "import sys, hf_mtl.tasks; print({'evaluate', 'sacrebleu', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
