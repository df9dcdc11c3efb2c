"""Kill a run at random moments, resume it each time, and compare its last weights with an unbroken run's.

The run has dropout, `exp3`, `metabalance` and `masking`, and keeps a single checkpoint.
Every other kill aims at a save.
"""

import argparse
import logging
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PrinterCallback, TrainerCallback

from hf_mtl import MultiTaskConfig, MultiTaskModel, MultiTaskTrainer, Task
from hf_mtl.storage.checkpoint_folders import complete_checkpoints

from . import ranks
from .workload import TaskRows, real_tasks

_SAVE_STEPS = 2
_TRUSTED_ROWS = 8


class _Heartbeat(TrainerCallback):
    def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
        Path(args.output_dir, "training").touch()


def _train(model: str, tasks: Sequence[TaskRows], steps: int, folder: Path) -> None:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    args = MultiTaskConfig(
        str(folder),
        sampler="exp3",
        gradient_method="metabalance",
        noise_method="masking",
        max_steps=steps,
        per_device_train_batch_size=4,
        save_steps=_SAVE_STEPS,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = MultiTaskTrainer(
        model,
        args,
        train_dataset={task.name: task.rows for task in tasks},
        trusted_dataset={tasks[0].name: tasks[0].rows.take(_TRUSTED_ROWS)},
        tasks=[Task(own.name, labels=own.labels, role="auxiliary" if n else "primary") for n, own in enumerate(tasks)],
        callbacks=[_Heartbeat()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=bool(complete_checkpoints(folder)))
    trainer.save_model()


def _wait(processes: Sequence[BaseProcess], until: Callable[[], bool]) -> float:
    """The seconds until the condition holds or the run is over."""
    began = time.monotonic()
    while not until() and all(process.is_alive() for process in processes):
        time.sleep(0.001)
    return time.monotonic() - began


def soak(model: str, tasks: Sequence[TaskRows], *, kills: int, seed: int) -> dict[str, Any]:
    chance, steps = random.Random(seed), 2 * _SAVE_STEPS * (kills + 1)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        ranks.launch(1, _train, model, tasks, steps, unbroken)
        heartbeat, staging = broken / "training", broken / "_hf_mtl_saving"
        killed, during_saves, resumed_from = 0, 0, []
        for number in range(kills):
            heartbeat.unlink(missing_ok=True)
            victims = ranks.start(1, _train, model, tasks, steps, broken)
            # Each victim is timed over one save, so that the kill fits the machine's pace, and the run moves on.
            last = complete_checkpoints(broken)[-1:]
            _wait(victims, heartbeat.exists)
            training = _wait(victims, lambda last=last: complete_checkpoints(broken)[-1:] not in (last, []))
            _wait(victims, lambda: not staging.exists())
            if number % 2:
                saving = max(training - _wait(victims, staging.exists), 0)
                time.sleep(chance.uniform(0, saving))
            else:
                time.sleep(chance.uniform(0, training))
            for victim in victims:
                victim.kill()
            killed += -signal.SIGKILL in ranks.finish(victims)
            during_saves += staging.exists()
            resumed_from += [path.name for path in complete_checkpoints(broken)[-1:]]
        ranks.launch(1, _train, model, tasks, steps, broken)
        expected, found = (MultiTaskModel.from_pretrained(folder).state_dict() for folder in (unbroken, broken))
    return {
        "kills": killed,
        "during a save": during_saves,
        "resumed from": ", ".join(name.removeprefix("checkpoint-") for name in resumed_from),
        "scheduled steps": steps,
        "identical": all(torch.equal(found[name], tensor) for name, tensor in expected.items()),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    found = soak(args.model, real_tasks("short", 3, 100), kills=args.kills, seed=args.seed)
    for name, value in found.items():
        print(f"{name}: {value}")
    return 0 if found["identical"] and found["kills"] == args.kills else 1


if __name__ == "__main__":
    sys.exit(main())
