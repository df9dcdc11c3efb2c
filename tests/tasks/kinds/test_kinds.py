import pytest
import torch
from torch import nn
from transformers import BertConfig, BertTokenizer, pipeline

from hf_mtl.tasks import BLANK, Task


def make(kind, **settings):
    return Task("t", kind=kind, labels=None if kind == "regression" else ["a", "b", "c"], **settings)


def mean_loss(task, logits, targets, smoothing=0.0):
    return task.spec.loss(task, logits, targets, smoothing).sum() / task.spec.unit_weights(task, targets).sum()


def random_targets(task, rows=30):
    """Targets whose first five rows are blank."""
    if task.spec.categorical:
        return torch.cat([torch.full((5,), BLANK), torch.arange(3), torch.randint(3, (rows - 8,))])
    targets = torch.randn(rows, 1) if task.kind == "regression" else torch.randint(2, (rows, 3)).float()
    targets[:5] = torch.nan
    return targets


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weights", [None, [0.5, 2.0, 3.0]])
@pytest.mark.parametrize("kind", ["classification", "token_classification"])
def test_cross_entropy_on_hard_and_soft_targets(kind, weights, smoothing):
    task = make(kind, class_weights=weights)
    logits, targets = torch.randn(30, 3), random_targets(task)
    expected = nn.CrossEntropyLoss(weights and torch.tensor(weights), label_smoothing=smoothing)(logits, targets)
    soft = (targets[:, None] == torch.arange(3)).float()
    torch.testing.assert_close(mean_loss(task, logits, targets, smoothing), expected)
    torch.testing.assert_close(mean_loss(task, logits, soft, smoothing), expected)
    assert task.spec.prior_loss(task, soft) == pytest.approx(task.spec.prior_loss(task, targets))


@pytest.mark.parametrize(
    ("task", "stock"),
    [
        (make("multi_label"), nn.BCEWithLogitsLoss()),
        (make("multi_label", class_weights=[1, 2, 3]), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3]))),
        (make("regression"), nn.MSELoss()),
    ],
)
def test_other_losses(task, stock):
    targets = random_targets(task)
    logits = torch.randn_like(targets)
    torch.testing.assert_close(mean_loss(task, logits, targets), stock(logits[5:], targets[5:]))


@pytest.mark.parametrize("kind", ["classification", "multi_label", "regression", "token_classification"])
def test_blank_rows_give_no_loss_and_no_gradient(kind):
    task = make(kind)
    targets = torch.from_numpy(task.spec.targets(task, [None, None], [1, 1]))
    logits = torch.randn(2, len(task.labels or "1"), requires_grad=True)
    losses = task.spec.loss(task, logits, targets, 0.1)
    losses.sum().backward()
    assert losses.tolist() == task.spec.unit_weights(task, targets).tolist() == [0, 0]
    assert not logits.grad.any()
    assert task.spec.prior_loss(task, targets) == 0


@pytest.mark.parametrize(
    ("kind", "cell"), [("classification", "z"), ("multi_label", ["z"]), ("token_classification", ["z"])]
)
def test_unknown_labels_are_not_trained_on(kind, cell):
    task = make(kind)
    assert task.spec.unit_weights(task, torch.from_numpy(task.spec.targets(task, [cell], [1]))).tolist() == [0]


@pytest.mark.parametrize(
    "task", [make("regression"), *(make(kind, class_weights=[1, 2, 5]) for kind in ("classification", "multi_label"))]
)
def test_prior_loss_is_the_best_constant_prediction(task):
    targets = random_targets(task)
    constant = torch.zeros(len(task.labels or "1"), requires_grad=True)
    optimiser = torch.optim.LBFGS([constant], max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        loss = mean_loss(task, constant.expand(len(targets), -1), targets)
        loss.backward()
        return loss.detach()

    optimiser.step(closure)
    assert task.spec.prior_loss(task, targets) == pytest.approx(float(closure()), abs=1e-4)


@pytest.mark.parametrize("kind", ["classification", "multi_label", "regression", "token_classification"])
def test_stock_pipelines_give_the_decoded_scores(kind):
    task = make(kind)
    tokenizer = BertTokenizer(
        {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "x", "y"])}
    )
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = BertConfig(vocab_size=7, initializer_range=0.5, **size, **task.spec.head_config(task))
    model = task.spec.auto_model.from_config(config).eval()
    logits = model(**tokenizer("x y", return_tensors="pt")).logits.detach()
    if task.spec.per_word:
        stock = pipeline("token-classification", model=model, tokenizer=tokenizer, device="cpu")("x y")
        tags, scores = task.spec.decode(task, logits[0, 1:-1], [0, 2])
        assert tags == [[], [word["entity"] for word in stock]]
        assert scores[1] == pytest.approx([word["score"] for word in stock])
        return
    stock = pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu", top_k=None)(["x y"])[0]
    by_label = {entry["label"]: entry["score"] for entry in stock}
    (prediction,), (score,) = task.spec.decode(task, logits, [1])
    expected = {
        "classification": (stock[0]["label"], stock[0]["score"]),
        "multi_label": (sorted(label for label in by_label if by_label[label] > 0.5), by_label),
        "regression": (stock[0]["score"], None),
    }[kind]
    assert (prediction, score) == tuple(pytest.approx(value, abs=1e-6) for value in expected)
