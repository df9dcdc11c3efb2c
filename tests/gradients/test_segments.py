import torch

from hf_mtl.gradients import engine
from hf_mtl.gradients.segments import SlotLoss, segments_by_slot
from tests import toys


def test_neighbours_of_one_slot_merge_and_rows_without_a_loss_or_tokens_are_left_out():
    row_ids = torch.tensor([0, 0, 1, 2, 2, 3, 5, 5])
    rows = [(0, range(1)), (0, range(1, 2)), (0, range(1, 2)), (0, range(3, 4)), (1, range(4, 5)), (2, range(5, 6))]
    losses = [SlotLoss(slot, span, torch.zeros(1)) for slot, span in rows]
    assert segments_by_slot(losses, row_ids) == [(0, 0, 3), (0, 5, 6), (2, 6, 8)]


def test_a_deeper_model_finds_no_more_segments(tmp_path, monkeypatch):
    calls, counts = [], []
    monkeypatch.setattr(engine, "segments_by_slot", lambda *args: calls.append(args) or segments_by_slot(*args))
    for layers in (2, 4):
        model = toys.backbone("qwen3", num_hidden_layers=layers)  # which also normalises each attention head
        toys.trainer(tmp_path / str(layers), toys.four_tasks()[:2], model=model, gradient_method="unit_norm").train()
        counts.append(len(calls) - sum(counts))
    assert counts[0] == counts[1] > 0
