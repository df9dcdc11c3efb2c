import json

import pytest
import torch
from datasets import Dataset
from pytest import approx
from transformers import AutoModel

from hf_mtl import Task, UserError
from hf_mtl.analysis import covariance
from hf_mtl.analysis.covariance import Sample, covariance_similarity, svd_weights
from hf_mtl.cli import main
from tests import layouts, toys


def diagonal(*values):
    return torch.tensor(values, dtype=torch.float64).diag()


def test_similarity_worked_examples():
    assert covariance_similarity(diagonal(2, 1), diagonal(1, 2)) == approx(0.565685, abs=1e-6)
    assert covariance_similarity(diagonal(2, 1), diagonal(2, 1)) == approx(0.824621, abs=1e-6)
    assert covariance_similarity(torch.tensor([[1, 0]]), torch.tensor([[0, 1]])) == 0
    assert covariance_similarity(diagonal(20, 1), diagonal(0, 1)) == 0  # under 1% of the variance is dropped
    assert covariance_similarity(diagonal(0, 0), diagonal(0, 1)) == 0


@pytest.mark.parametrize("seed", range(3))
def test_similarity_equals_the_trace_form_and_ignores_scale(seed):
    first, second = torch.randn(2, 200, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    a, b = first.T @ first, second.T @ second
    assert covariance_similarity(7 * first, second) == approx(((a @ b).trace() / a.trace() / b.trace()).sqrt().item())


@pytest.mark.parametrize(
    "labels, weights",
    [([(1, 0), (1, 0), (0, 1)], (1, 1, 0)), ([(2, 0), (1, 1), (0, 1)], (1.914184, 1.246876, 0.289784))],
)
def test_weights_worked_examples(labels, weights):
    assert svd_weights(torch.eye(2), list(torch.tensor(labels))).tolist() == approx(weights, abs=1e-6)


@pytest.mark.parametrize("width, independent", [(1, False), (2, False), (3, True), (5, True)])
def test_linear_tasks_transfer_only_through_a_bottleneck(width, independent):
    torch.manual_seed(width)
    inputs, labels = torch.randn(3, 30, 6, dtype=torch.float64), torch.randn(3, 30, 1, dtype=torch.float64)
    shared, heads = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((6, width), (3, width, 1)))
    optimizer = torch.optim.LBFGS([shared, heads], max_iter=300, tolerance_change=0, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = (inputs @ shared @ heads - labels).square().sum()
        value.backward()
        return value.detach()

    optimizer.step(loss)
    distance = (shared @ heads - torch.linalg.lstsq(inputs, labels).solution).abs().max()
    assert distance < 1e-5 if independent else distance > 1e-2


def test_task_weights_favour_what_tasks_share_whatever_the_units():
    torch.manual_seed(0)
    features = torch.randn(2000, 5)
    samples = {
        "a": Sample(features, features[:, :1]),
        "b": Sample(features[:1000], 100 * features[:1000, :1] + 7),
        "other": Sample(features, features[:, 1:2]),
    }
    assert covariance.task_weights(samples) == approx({"a": 1.5, "b": 1.5, "other": 0}, abs=0.15)
    assert covariance.task_weights(samples, rank=2) == approx(dict.fromkeys(samples, 1), abs=0.1)
    with pytest.raises(UserError, match="rank must be at least 1"):
        covariance.task_weights(samples, rank=0)


def test_features_are_the_stock_models_and_skip_blank_labels(tiny_bert):
    columns = toys.sentences(40)[:]
    for name in ("mood", "size", "animals"):
        columns[name][1] = None
    samples = covariance.sample_features(tiny_bert, Dataset.from_dict(columns), toys.four_tasks())
    stock, tokenizer = AutoModel.from_pretrained(tiny_bert), toys.tokenizer()
    texts = columns["text"][:1] + columns["text"][2:]
    means = torch.cat([stock(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts]).detach()
    torch.testing.assert_close(samples["mood"].features, means, atol=1e-4, rtol=1e-4)
    shapes = {name: tuple(sample.labels.shape) for name, sample in samples.items()}
    words = sum(map(len, columns["tokens"]))
    assert shapes == {"mood": (39, 3), "tags": (words, 2), "animals": (39, 4), "size": (39, 1)}
    expected = covariance_similarity(means, samples["tags"].features)
    assert covariance.task_similarities(samples)["tags"]["mood"] == approx(expected, abs=1e-4)


@pytest.mark.parametrize(("layout", "family"), [("answers", "bert"), ("pairs", "t5")])
def test_spans_and_target_sequences_are_refused(tmp_path, layout, family):
    with pytest.raises(UserError, match="cannot be measured for the kind"):
        covariance.sample_features(layouts.checkpoint(tmp_path, family), {"task": layouts.rows(layout)})


def test_a_language_model_has_a_column_only_for_the_tokens_that_occur(tmp_path):
    labels = covariance.sample_features(layouts.checkpoint(tmp_path, "gpt2"), {"a": layouts.rows("chat")})["a"].labels
    assert labels.any(0).all() and (labels.sum(1) == 1).all()


def test_the_command_reads_a_saved_run(tmp_path, capsys):
    tasks = [Task(name, text="text", label="mood") for name in "ab"]
    data = toys.datasets(tasks)
    toys.trainer(tmp_path / "run", tasks, data).save_model()
    for name, rows in data.items():
        rows.select_columns(["text", "mood"]).to_csv(tmp_path / f"{name}.csv")
    flags = ["--model_name_or_path", tmp_path / "run", "--validation_share", 0, "--rows", 20, "--rank", 2]
    capsys.readouterr()
    assert main(["similarity", *map(str, [tmp_path / "a.csv", tmp_path / "b.csv", *flags])]) == 0
    printed, samples = json.loads(capsys.readouterr().out), covariance.sample_features(tmp_path / "run", data, rows=20)
    assert printed["weights"] == approx(covariance.task_weights(samples, 2))
    assert printed["similarity"]["a"]["b"] == approx(
        covariance_similarity(*(sample.features for sample in samples.values()))
    )
