import gc

import pytest

from benchmarks import shared_data
from tests import toys


def pytest_collection_finish():
    gc.freeze()  # or each `train` begins by searching all imported modules for garbage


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
