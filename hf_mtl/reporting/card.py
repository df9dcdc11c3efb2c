"""Model cards. A card holds nothing but a `Record` and the tasks' descriptions: no rows and no paths."""

import io
import json
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from ruamel.yaml import YAML

from ..storage.atomic_write import write_atomically, write_json
from ..storage.card_files import CARD, RECORD, is_generated, signed, unsigned
from ..storage.formats import read_json, reading
from .standings import remarks, standings, standings_table
from .usage import multitask_snippet, stock_snippet
lazy from ..tasks import Task

_IN_FOLDER = 'Run this in the model\'s folder, or put its path in place of `"."`.\n\n'
_LABELS_SHOWN = 200
_HUB_TASKS = {
    "token_classification": "token-classification",
    "multiple_choice": "multiple-choice",
    "question_answering": "question-answering",
    "masked_lm": "fill-mask",
    "causal_lm": "text-generation",
    "seq2seq": "text-generation",
}


@dataclass
class Record:
    """How a model was trained and what it scored. It is saved with the model, for the cards of later exports."""

    base_model: str | None = None  # a Hub id
    datasets: dict[str, dict[str, str]] = field(default_factory=dict)  # Hub ids, by task and split
    scores: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # by task, split and metric
    # By task, split, baseline and metric.
    baselines: dict[str, dict[str, dict[str, dict[str, float]]]] = field(default_factory=dict)
    headlines: dict[str, tuple[str, bool]] = field(default_factory=dict)  # the main metric, and if lower is better
    constants: dict[str, int | float] = field(default_factory=dict)  # the commonest label's index, or the mean
    methods: list[tuple[str, str, str]] = field(default_factory=list)  # setting, choice, citation
    settings: dict[str, Any] = field(default_factory=dict)
    name: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)  # further front matter, such as `license`

    @classmethod
    def read(cls, folder: Path) -> Record:
        with reading(path := folder / RECORD):
            return TypeAdapter(cls).validate_python(read_json(path)) if path.is_file() else cls()

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, vars(self))


def write_multitask_card(folder: Path, record: Record, tasks: Sequence[Task]) -> None:
    """The card of a saved `MultiTaskModel`, and the record beside it."""
    record.write(folder)
    summary = "One backbone with a head for each task, trained with hf_mtl."
    _write(
        folder, _render(record, tasks, record.name or "Multi-task model", summary, "hf_mtl", multitask_snippet(tasks))
    )


def write_stock_card(folder: Path, record: Record, task: Task, *others: Task) -> None:
    """The card of the transformers checkpoint or peft adapter in the folder. The `others` have the same head."""
    library = "peft" if (folder / "adapter_config.json").is_file() else "transformers"
    snippet = stock_snippet(task, adapter=library == "peft", tokenizer=(folder / "tokenizer_config.json").is_file())
    summary = f"Trained with hf_mtl. It loads with {library}, and does not need hf_mtl."
    if task.pooling == "mean":
        summary += " Its last encoder layer only averages the tokens, so use it for inference, and do not fine-tune it."
    name = record.name or ", ".join(one.name for one in (task, *others))
    _write(folder, _render(record, [task, *others], name, summary, library, snippet))


def with_repo_id(card: bytes, repo_id: str, revision: str | None) -> bytes:
    """A generated card whose snippet loads from this repository."""
    source = json.dumps(repo_id) + (f", revision={json.dumps(revision)}" if revision else "")
    text = unsigned(card).decode()
    loads = r'(?m)^(\w+ = \w+\.(?:pipeline|from_pretrained)\()"[^"]*"(, revision="[^"]*")?'
    return signed(re.sub(loads, lambda call: call[1] + source, text).replace(_IN_FOLDER, "").encode())


def _write(folder: Path, text: str) -> None:
    path = folder / CARD
    if not path.exists() or is_generated(path.read_bytes()):
        write_atomically(path, signed(text.encode()))


def _render(record: Record, tasks: Sequence[Task], name: str, summary: str, library: str, snippet: str) -> str:
    scores = [
        (task.name, split, metric, f"{value:.4f}")
        for task in tasks
        for split, metrics in record.scores.get(task.name, {}).items()
        for metric, value in metrics.items()
    ]
    described = [(task.name, task.spec.name, task.role, _inputs(task), _labels(task)) for task in tasks]
    sections = {
        "Usage": f"{_IN_FOLDER}```python\n{snippet}\n```",
        "Tasks": _table(("task", "kind", "role", "input", "labels"), described),
        "Scores": _table(("task", "data", "metric", "value"), scores),
        "Baselines": _baselines(record, tasks),
        "Methods": _table(("setting", "choice", "source"), record.methods),
        "Settings": _table(("setting", "value"), list(record.settings.items())),
    }
    base = f" Its base model is {_text(record.base_model)}." if record.base_model else ""
    parts = [f"---\n{_front_matter(record, tasks, name, library)}---", f"# {_text(name)}", summary + base]
    return "\n\n".join([*parts, *(f"## {title}\n\n{body}" for title, body in sections.items() if body)]) + "\n"


def _baselines(record: Record, tasks: Sequence[Task]) -> str:
    found = [one for one in standings(record, [task.name for task in tasks]) if one.baselines]
    table = standings_table(found)
    return "\n\n".join([_table(table.header, table.rows), *map(_text, remarks(found))])


def _front_matter(record: Record, tasks: Sequence[Task], name: str, library: str) -> str:
    results = []
    for task in tasks:
        for split, scores in record.scores.get(task.name, {}).items():
            dataset = record.datasets.get(task.name, {}).get(split)
            results.append(
                {
                    "task": {"type": _hub_task(task), "name": task.name},
                    "dataset": {"type": dataset or "unknown", "name": dataset or task.name, "split": split},
                    "metrics": [{"type": metric, "value": value} for metric, value in scores.items()],
                }
            )
    datasets = [dataset for splits in record.datasets.values() for dataset in splits.values()]
    data = {
        **record.metadata,
        "library_name": library,
        "pipeline_tag": None if library == "hf_mtl" else _hub_task(tasks[0]),
        "base_model": record.base_model,
        "tags": list(dict.fromkeys(["hf_mtl", *map(_hub_task, tasks), *record.metadata.get("tags", ())])),
        "datasets": list(dict.fromkeys([*datasets, *record.metadata.get("datasets", ())])),
        "model-index": results and [{"name": name, "results": results}],
    }
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version, yaml.default_flow_style = (1, 1), False  # so that a task named `no` is quoted for every reader
    yaml.dump({key: value for key, value in data.items() if value}, stream)
    return stream.getvalue().partition("---\n")[2]


def _hub_task(task: Task) -> str:
    return _HUB_TASKS.get(task.spec.name, "token-classification" if task.spec.per_word else "text-classification")


def _inputs(task: Task) -> str:
    return " + ".join(filter(None, (task.prefix and repr(task.prefix), task.text, task.question, task.text_pair)))


def _labels(task: Task) -> str:
    labels = task.output_names
    more = f" and {len(labels) - _LABELS_SHOWN:,} more" * (len(labels) > _LABELS_SHOWN)
    return ", ".join(labels[:_LABELS_SHOWN]) + more


def _table(header: Sequence[str], rows: Sequence[Iterable[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _text(value: Any) -> str:
    """One line that Markdown shows as it is, without markup or links."""
    line = " ".join(str(value).split())
    special = re.escape("".join(sorted(set(string.punctuation) - set("_.,-()/+=;'%?"))))
    return re.sub(rf"[{special}]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", r"\\\g<0>", line)
