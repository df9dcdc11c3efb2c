"""The command line under the real launchers, with the shipped launcher files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from benchmarks import ranks
from hf_mtl import MultiTaskModel
from hf_mtl.cli import main
from tests import toys

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[2] / "recipes" / "accelerate_configs"


def accelerate():
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", ranks.free_port()]
    return [["accelerate.commands.launch", "--config_file", CONFIGS / "fsdp2.yaml", *address]]


def two_machines():
    address = ["--master_addr", "127.0.0.1", "--master_port", ranks.free_port()]
    return [["torch.distributed.run", "--nnodes", 2, "--node_rank", node, *address] for node in range(2)]


LAUNCHERS = {"accelerate": accelerate, "torchrun": two_machines}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_bert):
    """The folder of the runs, and what each launch printed."""
    folder = tmp_path_factory.mktemp("launchers")
    toys.sentences(31).save_to_disk(folder / "train")
    toys.sentences(13, 1).to_json(folder / "held.jsonl")
    files = {"train": "train", "validation": "held.jsonl", "test": "held.jsonl"}
    tasks = [{"name": "mood", "text": "text", "label": "mood"}, {"name": "tags", "text": "tokens", "label": "tags"}]
    recipe = {"model_name_or_path": tiny_bert, "tasks": [task | files for task in tasks], "gradient_method": "mgda"}
    recipe |= {"use_cpu": True, "max_steps": 3, "learning_rate": 0.01, "adam_epsilon": 0.01}
    recipe["head_init"] = "random"  # a linear probe's line search magnifies the rounding of other batches
    (folder / "recipe.yaml").write_text(json.dumps(recipe))

    def train(name, batch):
        flags = ["--output_dir", str(folder / name), "--per_device_train_batch_size", str(batch)]
        return ["train", str(folder / "recipe.yaml"), *flags]

    started = []
    for name, commands in LAUNCHERS.items():
        with (folder / f"{name}.log").open("ab") as log:
            for command in commands():
                line = [sys.executable, "-m", *map(str, command), "-m", "hf_mtl", *train(name, 4)]
                started.append(subprocess.Popen(line, stdout=log, stderr=log, env=os.environ | ranks.ENVIRONMENT))
    try:
        assert main(train("alone", 8)) == 0
        statuses = {process.wait(ranks.PATIENCE) for process in started}
    finally:
        for process in started:
            process.terminate()
    printed = {name: (folder / f"{name}.log").read_text() for name in LAUNCHERS}
    assert statuses == {0}, "\n".join(printed.values())
    return folder, printed


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launched_run_equals_a_single_process(runs, tiny_bert, name):
    folder, printed = runs
    found, expected = (toys.weights(MultiTaskModel.from_pretrained(folder / run)) for run in (name, "alone"))
    assert (found - expected).abs().max() < 1e-6
    scores, alone = (json.loads((folder / run / "all_results.json").read_text()) for run in (name, "alone"))
    for key in ("train_loss", "eval_loss", "test_loss", "test_tags_f1", "test_mood_accuracy"):
        assert scores[key] == pytest.approx(alone[key], abs=1e-5)
    assert printed[name].count("Training in 2 processes on cpu") == printed[name].count("Saved to") == 1
    assert {path.name for path in (folder / name).iterdir()} == {path.name for path in (folder / "alone").iterdir()}


def test_the_log_says_that_fsdp_does_not_run_on_the_cpu(runs):
    _, printed = runs
    assert "FSDP was asked for, but is not running" in printed["accelerate"] and "(DDP)" in printed["accelerate"]
    assert "FSDP" not in printed["torchrun"]


@pytest.mark.parametrize("file", sorted(CONFIGS.iterdir()), ids=lambda file: file.name)
def test_accelerate_reads_the_launcher_files(file):
    assert load_config_from_file(str(file)).num_processes > 1
