from contextlib import ExitStack

import pytest

from hf_mtl.storage.atomic_write import atomic_path, write_atomically
from tests import toys

OURS = ["README.md", "hf_mtl_card.json", "hf_mtl.json", "training_args.json", "draws.jsonl"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomically(tmp_path / "a", "old")
    with pytest.raises(OSError, match="full"), atomic_path(tmp_path / "a") as draft:
        draft.write_text("ne")
        raise OSError("The disk is full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "a").touch(0o600)
    write_atomically(tmp_path / "a", "new")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    write_atomically(tmp_path / "link", "é")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "a").read_bytes() == "é".encode()


def test_a_saved_model_is_never_rewritten_under_a_reader(tmp_path):
    """Another rank may load the model while the first adds scores to its card."""
    trainer = toys.trainer(tmp_path, max_steps=1, given={"eval_dataset": toys.sentences(5)})
    trainer.train()
    trainer.save_model()
    before = {name: (tmp_path / name).read_bytes() for name in OURS}
    with ExitStack() as stack:
        readers = {name: stack.enter_context((tmp_path / name).open("rb")) for name in OURS}
        trainer.evaluate()
        assert (tmp_path / "hf_mtl_card.json").read_bytes() != before["hf_mtl_card.json"]
        trainer.args.max_steps = 2
        trainer.args.overwrite_output_dir = True
        trainer.train()
        trainer.model.drop_task("size")
        trainer.save_model()
        assert all((tmp_path / name).read_bytes() != before[name] for name in OURS)
        assert {name: reader.read() for name, reader in readers.items()} == before
