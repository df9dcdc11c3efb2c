import shutil

import pytest

from hf_mtl.cli import main
from tests import toys


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "mood.csv"
    toys.sentences(24).select_columns(["text", "mood"]).to_csv(path)
    return path


@pytest.fixture(scope="session")
def train(rows, tiny_bert):
    """The `train` command on one small file. Returns its exit status."""

    def command(folder, *flags):
        words = [rows, "--model_name_or_path", tiny_bert, "--output_dir", folder, "--max_steps", 2, "--save_steps", 1]
        return main(["train", *map(str, words), "--use_cpu", "--disable_tqdm", *map(str, flags)])

    return command


@pytest.fixture(scope="session")
def finished(tmp_path_factory, train, rows):
    folder = tmp_path_factory.mktemp("finished")
    assert train(folder, "--test", rows) == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A run of the test's own, with two checkpoints, and validation and test scores."""
    return shutil.copytree(finished, tmp_path / "run")
