import gc
import os
from itertools import groupby

import pytest
import torch

from benchmarks import shared_data
from tests import toys


def pytest_configure():
    torch.set_num_threads(1)  # the models are tiny, and test processes run side by side
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("CI", "1")  # or TRL's trainers report their use to the Hub


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sampled = [item for item in items if item.get_closest_marker("every_third")]
    for _, cases in groupby(sampled, lambda item: item.function):
        for number, item in enumerate(cases):
            if number % 3:
                item.add_marker("slow")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Or each `train` begins by searching all that earlier tests have imported for garbage."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or triton's bindings report every frozen object as a leak


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference files."""
    folder = shared_data.folder()
    if not (folder / "data").is_dir():
        pytest.skip("set HF_MTL_SHARED to the folder that holds data/")
    return folder


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The path of a tiny random BERT with its tokenizer."""
    folder = tmp_path_factory.mktemp("tiny_bert")
    toys.backbone("bert").save_pretrained(folder)
    toys.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def as_long_texts(monkeypatch):
    """The last layer leaves out unread queries even in the toys' short sentences."""
    monkeypatch.setattr("hf_mtl.modeling.attention.LONG", 0)
