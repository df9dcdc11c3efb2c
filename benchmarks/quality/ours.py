"""hf_mtl with no setting given but those named, scored through its pipeline."""

import tempfile
import time
from collections.abc import Sequence
from typing import Any

from transformers import PrinterCallback

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task, pipeline

from .cases import MODELS, Case
from .peers import SCORED


def _task(case: Case, role: str) -> Task:
    labels = case.classes() if case.kind in ("classification", "multi_label", "token_classification") else None
    question = "question" if case.kind == "multiple_choice" else None
    columns = {"text": case.text, "text_pair": case.text_pair or "", "label": case.label, "question": question}
    return Task(case.name, case.kind, role=role, labels=labels, **columns)


def ours(
    model: str,
    primary: Sequence[Case],
    seed: int,
    auxiliary: Sequence[Case] = (),
    settings: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Each primary task's scores, and the CPU seconds from the model's name to the trained model.

    The run sees training rows only, as the stock `Trainer` does. Multi-label tasks always get
    their validation rows, on which the peers choose a threshold too.
    """
    start, settings = time.process_time(), dict(settings or {})
    tasks = [_task(case, "primary") for case in primary] + [_task(case, "auxiliary") for case in auxiliary]
    train = {case.name: case.rows("train", seed) for case in (*primary, *auxiliary)}
    validation = {case.name: case.rows("validation") for case in primary if case.kind == "multi_label"}
    with tempfile.TemporaryDirectory() as folder:
        args = MultiTaskConfig(folder, seed=seed, save_strategy="no", disable_tqdm=True, use_cpu=True, **settings)
        trainer = MultiTaskTrainer(MODELS[model], args, None, train, validation or None, tasks=tasks)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    found: dict[str, Any] = {"seconds": time.process_time() - start, "steps": trainer.state.global_step}
    pipe = pipeline(trainer.model)
    for case in primary:
        found[case.name] = {}
        for split in SCORED:
            rows = case.rows(split)
            found[case.name][split] = case.score(pipe.predict(rows, [case.name])[case.name][0], rows)
    return found
