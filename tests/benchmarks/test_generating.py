import torch

from benchmarks import generating
from benchmarks.one_head_peers import OneHeadWorkload
from benchmarks.settings import smoke_settings
from benchmarks.workload import TaskRows
from tests import toys


def test_the_peer_generates_our_texts(tmp_path):
    torch.manual_seed(0)  # some random models write nothing
    rows = toys.sentences(7).select_columns(["text", "other"]).rename_column("other", "label")
    model = smoke_settings(tmp_path).encoder_decoder
    workload = OneHeadWorkload(model, [TaskRows("back", rows, None)], 1, 1, 24, "seq2seq")
    ours = [answer["back"]["label"] for answer in generating.our_generator(workload)(rows[:]["text"])]
    assert any(ours) and ours == generating.stock_generator(workload, 3)(rows[:]["text"])
