"""A recipe, from a YAML file or bare data files, to a finished run.

Reading a recipe imports neither torch nor transformers, so that most mistakes are reported at once.
"""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datasets import Dataset
from pydantic import ConfigDict, TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from .data.reading import Source, read_table, require_path, split_name
from .data.writing import check_folder
from .errors import UserError, unknown

if TYPE_CHECKING:
    from .config import MultiTaskConfig
    from .tasks import Task
    from .trainer import MultiTaskTrainer

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUICKSTART = Path(__file__).parent / "quickstart" / "quickstart.yaml"
SPLITS = ("train", "validation", "test", "trusted")

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000  # with aliases expanded
MAX_DEPTH = 20


@dataclasses.dataclass
class Recipe:
    """What to train: `tasks` holds `Task` fields, `sources[split][task]` data, `settings` `MultiTaskConfig` fields."""

    model_name_or_path: str
    tasks: list[dict[str, Any]]
    sources: dict[str, dict[str, Source]]
    settings: dict[str, Any]
    origin: str = "the recipe"

    @classmethod
    def load(cls, path: str | Path) -> "Recipe":
        """Read a YAML file, or the shipped `quickstart`. Data paths are relative to the file, after any symlink."""
        path = QUICKSTART if path == "quickstart" else Path(path)
        settings, folder = _read_yaml(path), path.resolve().parent
        if not isinstance(settings, dict):
            raise UserError(f"{path} is not a recipe. It needs `key: value` lines, with `tasks:` among them.")
        entries = settings.pop("tasks", None)
        if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
            raise UserError(f"{path} needs `tasks:`, a list of entries such as `- {{name: topic, train: train.csv}}`.")

        tasks: list[dict[str, Any]] = []
        sources: dict[str, dict[str, Source]] = {split: {} for split in SPLITS}
        for number, entry in enumerate(entries, 1):
            for key in ("name", "train"):
                if entry.get(key) is None:
                    raise UserError(f"{path}: task {number} has no `{key}`. Each task needs `name` and `train`.")
            name = _typed(f"{path}: `name` of task {number}", entry["name"], str)
            if name in sources["train"]:
                raise UserError(f"{path}: two tasks are named {name!r}. Rename one.")
            tasks.append({key: value for key, value in entry.items() if key not in SPLITS} | {"name": name})
            for split in SPLITS:
                if entry.get(split) is not None:
                    sources[split][name] = _source(f"{path}: `{split}` of task {name!r}", entry[split], folder)

        model = _typed(f"{path}: `model_name_or_path`", settings.pop("model_name_or_path", DEFAULT_MODEL), str)
        if os.path.isdir(folder / model):
            model = str(folder / model)
        return cls(model, tasks, sources, {"output_dir": f"runs/{path.stem}", **settings}, str(path))

    @classmethod
    def from_files(
        cls,
        train: Sequence[str | Path],
        *,
        validation: Sequence[str | Path] = (),
        test: Sequence[str | Path] = (),
        trusted: Sequence[str | Path] = (),
        **task_fields: Any,
    ) -> "Recipe":
        """One task per training file, named after it. Other splits give one file per training file, in order."""
        files = dict(zip(SPLITS, (train, validation, test, trusted), strict=True))
        for split, paths in files.items():
            if paths and len(paths) != len(train):
                raise UserError(
                    f"There are {len(train)} training files and {len(paths)} {split} files. "
                    f"Give one {split} file per training file, in the same order, or write a recipe."
                )
            for path in paths:
                require_path(Path(path).expanduser())
        names = _task_names([Path(os.path.abspath(path)) for path in train])
        sources: dict[str, dict[str, Source]] = {
            split: dict(zip(names, paths, strict=False)) for split, paths in files.items()
        }
        tasks = [{"name": name, **task_fields} for name in names]
        return cls(DEFAULT_MODEL, tasks, sources, {"output_dir": f"runs/{names[0]}"}, "the command")

    def override(self, **settings: Any) -> "Recipe":
        """A copy with these settings, which may include `model_name_or_path`, in place of its own."""
        model = _typed("`model_name_or_path`", settings.pop("model_name_or_path", self.model_name_or_path), str)
        origin = f"{self.origin} or its flags" if settings else self.origin
        return dataclasses.replace(self, model_name_or_path=model, settings=self.settings | settings, origin=origin)

    def read_data(self) -> dict[str, dict[str, Dataset]]:
        """Datasets by split and task. Tasks that name the same source get one object, and so share an encoder pass."""
        tables: dict[str, Dataset] = {}

        def read_once(source: Source) -> Dataset:
            key = repr(sorted(source.items(), key=str)) if isinstance(source, Mapping) else os.path.realpath(source)
            if key not in tables:
                tables[key] = read_table(source)
            return tables[key]

        return {
            split: {name: read_once(source) for name, source in self.sources.get(split, {}).items()} for split in SPLITS
        }

    def build_trainer(self, data: Mapping[str, dict[str, Dataset]]) -> "MultiTaskTrainer":
        """A trainer for the result of `read_data`, with every split checked."""
        from .trainer import MultiTaskTrainer

        trainer = MultiTaskTrainer(
            model=self.model_name_or_path,
            tasks=self.build_tasks(),
            args=self.build_config(),
            train_dataset=data["train"],
            eval_dataset=data["validation"] or None,
            trusted_dataset=data["trusted"] or None,
        )
        if data["test"]:
            trainer.check_dataset(data["test"], "test")
        return trainer

    def build_tasks(self) -> list["Task"]:
        from .tasks import Task

        for fields in self.tasks:
            _check_keys(f"task {fields['name']!r}", fields, [*_field_types(Task), *SPLITS])
        return [Task(**fields) for fields in self.tasks]

    def build_config(self) -> "MultiTaskConfig":
        from transformers.integrations import get_available_reporting_integrations

        from .config import MultiTaskConfig

        types = _field_types(MultiTaskConfig) | {"resume_from_checkpoint": bool | str | None}
        _check_keys(self.origin, self.settings, [*types, "model_name_or_path"])
        settings = {key: _typed(f"`{key}` in {self.origin}", value, types[key]) for key, value in self.settings.items()}
        try:
            config = MultiTaskConfig(**settings)
        except ValueError as error:
            raise UserError(f"The settings of {self.origin} cannot be used. {error}") from None
        check_folder(config.output_dir)
        if absent := set(config.report_to) - {*get_available_reporting_integrations(), "all", "none"}:
            raise UserError(f"`report_to` names {min(absent)!r}, which is no installed logger. Install or remove it.")
        return config


def run(recipe: Recipe) -> tuple["MultiTaskTrainer", dict[str, float]]:
    """Train, save, and score the validation and test data. The metrics are also written to `all_results.json`."""
    data = recipe.read_data()
    trainer = recipe.build_trainer(data)
    metrics = dict(trainer.train().metrics)
    trainer.save_model()
    trainer.save_state()
    trainer.save_metrics("train", metrics)
    for split, prefix in (("validation", "eval"), ("test", "test")):
        if data[split]:
            scores = trainer.evaluate(data[split] if split == "test" else None, metric_key_prefix=prefix)
            trainer.save_metrics(prefix, scores)
            metrics |= scores
    return trainer, metrics


def parse_yaml(text: str | bytes, where: str) -> Any:
    """YAML 1.2, in which `off` is a word and `5e-5` a number. Duplicate keys and runaway aliases are refused."""
    try:
        _check_extent(YAML(typ="safe", pure=True).compose(text), where)
        return YAML(typ="safe", pure=True).load(text)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except MarkedYAMLError as error:
        remedy = "Keep one of the two." if isinstance(error, DuplicateKeyError) else "Correct the YAML there."
        raise UserError(f"{where}, line {error.problem_mark.line + 1}: {error.problem}. {remedy}") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{where} is not valid YAML in UTF-8. Correct it and save it again. {error}") from None


def _read_yaml(path: Path) -> Any:
    require_path(path)
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a readable YAML file.") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes. Keep data in files that the recipe names.")
    return parse_yaml(text, str(path))


def _check_extent(root: Node | None, where: str) -> None:
    """A few lines of aliases can stand for billions of values, so count them before anything is built."""
    level, count = [root], 0
    for _ in range(MAX_DEPTH):
        below: list[Node | None] = []
        for node in level:
            if isinstance(node, SequenceNode):
                below += node.value
            elif isinstance(node, MappingNode):
                below += [part for pair in node.value for part in pair]
            if count + len(below) > MAX_VALUES:
                raise UserError(f"{where} expands to more than {MAX_VALUES:,} values. Remove nested aliases.")
        if not below:
            return
        level, count = below, count + len(below)
    raise UserError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _source(what: str, given: Any, folder: Path) -> Source:
    if isinstance(given, dict):
        return given
    if not isinstance(given, str):
        raise UserError(f"{what} must be one path, or {{dataset: ID, config: NAME, split: NAME}} for the Hub.")
    path = folder / os.path.expanduser(given)
    if not os.path.exists(path):
        raise UserError(f"{what} is {path}, which does not exist. Write data paths relative to the recipe.")
    return path


def _task_names(paths: Sequence[Path]) -> list[str]:
    """Each file's name, or where files have the same name, as in `sst2/train.csv`, its folder's."""
    from .tasks import task_name

    names = [task_name(path.name if path.is_dir() else split_name(path)[0]) for path in paths]
    uses = Counter(name.casefold() for name in names)
    names = [
        task_name(path.parent.name) if uses[name.casefold()] > 1 else name
        for name, path in zip(names, paths, strict=True)
    ]
    if len({name.casefold() for name in names}) < len(names):
        raise UserError(
            f"Tasks are named after their files, and these names are not distinct: {', '.join(names)}. "
            "Rename a file, or name the tasks in a recipe."
        )
    return names


def _field_types(cls: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(cls) if field.init}


def _check_keys(where: str, given: Mapping[Any, Any], known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            raise unknown(f"key in {where}:", key, known)


def _typed(what: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type. `TrainingArguments` checks none, and would take the word `no` as true."""
    adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))
    try:
        converted = adapter.validate_python(value)
    except ValidationError as error:
        raise UserError(f"{what} cannot be {value!r:.80}. {error.errors()[0]['msg']}.") from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise UserError(f"{what} is not a switch. Give it a number.")
    return converted
