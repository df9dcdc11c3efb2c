"""What to train, as a YAML file or a list of data files gives it."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
lazy from datasets import Dataset

from ..data.files import Source, require_path, split_name
from ..errors import UserError, raise_together
from ..limits import MAX_TASKS, TOO_MANY_TASKS
from ..redaction import without_secrets
from .keys import SPLITS, setting_keys, task_keys, unknown_keys
from .yaml_files import read_yaml
lazy from ..config import MultiTaskConfig
lazy from ..data.reading import read_table
lazy from ..data.streaming import open_stream, standing_for
lazy from ..tasks import task_name
lazy from ..training.arguments import check_destinations

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUICKSTART = Path(__file__).parents[1] / "quickstart" / "quickstart.yaml"


@dataclasses.dataclass
class Recipe:
    """What to train: `tasks` holds `Task` fields, `sources[split][task]` data, `settings` `MultiTaskConfig` fields."""

    model_name_or_path: str
    tasks: list[dict[str, Any]]
    sources: dict[str, dict[str, Source | list[Source]]]  # only trusted rows may come from several
    settings: dict[str, Any] = dataclasses.field(repr=False)  # they may hold a token
    origin: str = "the recipe"
    validation_share: float | None = None  # of the training rows, for a task without validation data
    peft_config: dict[str, Any] | None = None  # the options of a LoRA adapter

    @classmethod
    def load(cls, path: str | Path, data_dir: str | Path | None = None) -> Recipe:
        """Read a YAML file, or the shipped `quickstart`. Data paths are relative to the file, after any symlink.

        With `data_dir`, each task's splits are the files there, in place of those that the recipe names.
        """
        path = QUICKSTART if path == "quickstart" else Path(path)
        settings, folder = read_yaml(path), path.resolve().parent
        if not isinstance(settings, dict):
            raise UserError(f"{path} is not a recipe. It needs `key: value` lines, with `tasks:` among them.")
        mistakes = unknown_keys(str(path), settings, [*setting_keys(settings), "tasks"])
        entries = settings.pop("tasks", None)
        if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
            needs = f"{path} needs `tasks:`, a list of entries such as `- {{name: topic, train: train.csv}}`."
            raise UserError(" ".join([*mistakes, needs]))
        if len(entries) > MAX_TASKS:
            raise UserError(f"{path}: {TOO_MANY_TASKS}")

        recipe = cls(DEFAULT_MODEL, [], {split: {} for split in SPLITS}, {"output_dir": f"runs/{path.stem}"}, str(path))
        for number, entry in enumerate(entries, 1):
            mistakes += recipe._add_task(number, entry, folder, data_dir)
        raise_together(mistakes)
        recipe = recipe.override(**settings)
        if os.path.isdir(folder / recipe.model_name_or_path):
            recipe.model_name_or_path = str(folder / recipe.model_name_or_path)
        return dataclasses.replace(recipe, origin=str(path))

    def _add_task(self, number: int, entry: dict[Any, Any], folder: Path, data_dir: str | Path | None) -> list[str]:
        """Add an entry of `tasks:`, and return its mistakes."""
        name = entry.get("name")
        mistakes = unknown_keys(f"{self.origin}, task {name or number!r:.80}", entry, task_keys())
        if missing := [key for key in ("name", "train") if entry.get(key) is None]:
            return mistakes or [f"{self.origin}: task {number} has no `{missing[0]}`. Give it `name` and `train`."]
        name = _typed(f"{self.origin}: `name` of task {number}", name, str)
        if name in self.sources["train"]:
            mistakes.append(f"{self.origin}: two tasks are named {name!r}. Rename one.")
        self.tasks.append({key: value for key, value in entry.items() if key not in SPLITS} | {"name": name})
        if data_dir is not None:
            entry, folder = _local_splits(Path(data_dir).expanduser(), name), Path()
        for split in (split for split in SPLITS if entry.get(split) is not None):
            try:
                what, given = f"{self.origin}: `{split}` of task {name!r}", entry[split]
                if split == "trusted" and isinstance(given, list) and given:
                    self.sources[split][name] = [_source(what, one, folder) for one in given]
                else:
                    self.sources[split][name] = _source(what, given, folder)
            except UserError as error:
                mistakes.append(str(error))
        return mistakes

    @classmethod
    def from_files(
        cls,
        train: Sequence[str | Path],
        *,
        validation: Sequence[str | Path] = (),
        test: Sequence[str | Path] = (),
        trusted: Sequence[str | Path] = (),
        unlabeled: Sequence[str | Path] = (),
        **task_fields: Any,
    ) -> Recipe:
        """One task per training file, named after it. Other splits give one file per training file, in order.

        A sole task may have several trusted files.
        """
        files = dict(zip(SPLITS, (train, validation, test, trusted, unlabeled), strict=True))
        for split, paths in files.items():
            if paths and len(paths) != len(train) and (split, len(train)) != ("trusted", 1):
                raise UserError(
                    f"There are {len(train)} training files and {len(paths)} {split} files. "
                    f"Give one {split} file per training file, in the same order, or write a recipe."
                )
            for path in paths:
                require_path(Path(path).expanduser())
        names = _task_names([Path(os.path.abspath(path)) for path in train])
        if "name" in task_fields:
            if len(train) > 1:
                raise UserError("`name` names one task, but there are several files. Name the tasks in a recipe.")
            names = [task_fields["name"]]
        sources: dict[str, dict[str, Source | list[Source]]] = {
            split: dict(zip(names, paths, strict=False)) for split, paths in files.items()
        }
        if len(trusted) > len(train):
            sources["trusted"] = {names[0]: list(trusted)}
        tasks = [{"name": name, **task_fields} for name in names]
        return cls(DEFAULT_MODEL, tasks, sources, {"output_dir": f"runs/{names[0]}"}, "the command")

    def override(self, /, **settings: Any) -> Recipe:
        """A copy with these settings in place of its own. Any key of a recipe but `tasks` may be among them."""
        origin = f"{self.origin} or its flags" if settings else self.origin
        raise_together(unknown_keys(origin, settings, setting_keys(settings)))
        model = _typed("`model_name_or_path`", settings.pop("model_name_or_path", self.model_name_or_path), str)
        share = settings.pop("validation_share", self.validation_share)
        share = _typed("`validation_share`", share, float | None)
        if share is not None and not 0 <= share <= 0.5:
            raise UserError(f"`validation_share` cannot be {share:g}. Give a fraction from 0, for none, to 0.5.")
        lora = _typed("`peft_config`", settings.pop("peft_config", self.peft_config), dict[str, Any] | None)
        return Recipe(
            os.path.expanduser(model), self.tasks, self.sources, self.settings | settings, origin, share, lora
        )

    def streams(self, task: str) -> bool:
        """Whether the task's training data is streamed. Its source decides, or else the task, or else the run."""
        source, fields = self.sources["train"][task], next(one for one in self.tasks if one["name"] == task)
        levels = (source if isinstance(source, Mapping) else {}, fields, self.settings)
        given = next((level["streaming"] for level in levels if level.get("streaming") is not None), False)
        return _typed(f"`streaming` in {self.origin}", given, bool)

    def read_data(self, on_error: Callable[[UserError], None] | None = None) -> dict[str, dict[str, Any]]:
        """Datasets by split and task. Tasks that name the same source get one object, and so share an encoder pass.

        With `on_error`, a source that cannot be read is reported to it and left out. A list of sources gives a list.
        A stream gives its first rows, which stand for it.
        """
        tables: dict[tuple[str, bool], Dataset | None] = {}

        def read_once(source: Source, streamed: str | None = None) -> Dataset | None:
            path = repr(sorted(source.items(), key=str)) if isinstance(source, Mapping) else os.path.realpath(source)
            if (key := (path, streamed is None)) not in tables:
                tables[key] = None
                try:
                    tables[key] = read_table(source) if streamed is None else _first_rows(streamed, source)
                except UserError as error:
                    if on_error is None:
                        raise
                    on_error(error)
            return tables[key]

        def read(split: str, name: str) -> Dataset | list[Dataset] | None:
            if not isinstance(source := self.sources[split][name], list):
                return read_once(source, name if split == "train" and self.streams(name) else None)
            return [table for table in map(read_once, source) if table is not None] or None

        return {
            split: {name: table for name in sources if (table := read(split, name)) is not None}
            for split, sources in self.sources.items()
        }

    def build_config(self) -> MultiTaskConfig:
        types = {field.name: field.type for field in dataclasses.fields(MultiTaskConfig)}
        types["resume_from_checkpoint"] = bool | str | None
        settings = {key: _typed(f"`{key}` in {self.origin}", value, types[key]) for key, value in self.settings.items()}
        try:
            config = MultiTaskConfig(**settings)
        except ValueError as error:
            raise UserError(f"The settings of {self.origin} cannot be used. {error}") from None
        check_destinations(config)
        return config


def _first_rows(task: str, source: Source) -> Dataset:
    try:
        stream = open_stream(source)
        return standing_for(stream, stream.first_rows())
    except UserError as error:
        raise UserError(f"Task {task!r}: {error}") from None


def _source(what: str, given: Any, folder: Path) -> Source:
    if isinstance(given, dict):
        return given
    if not isinstance(given, str):
        raise UserError(f"{what} must be one path, or {{dataset: ID, config: NAME, split: NAME}} for the Hub.")
    path = folder / os.path.expanduser(given)
    if not os.path.exists(path):
        raise UserError(f"{what} is {path}, which does not exist. Write data paths relative to the recipe.")
    return path


def _local_splits(data_dir: Path, task: str) -> dict[str, str]:
    """The files named after a split in the task's own folder, or else in `data_dir` itself."""
    folder = data_dir / task if (data_dir / task).is_dir() else data_dir
    found = {split: sorted([*folder.glob(split), *folder.glob(f"{split}.*")]) for split in SPLITS}
    if not found["train"]:
        raise UserError(
            f"{folder} has no training file for task {task!r}. Put one at {data_dir / task / 'train.csv'}; "
            "any other format will do too."
        )
    for split, paths in found.items():
        if len(paths) > 1:
            raise UserError(f"{folder} has several {split} files: {', '.join(p.name for p in paths)}. Keep one there.")
    return {split: str(paths[0]) for split, paths in found.items() if paths}


def _task_names(paths: Sequence[Path]) -> list[str]:
    """Each file's name, or where files have the same name, as in `sst2/train.csv`, its folder's."""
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


def _typed(what: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type. `TrainingArguments` checks none, and would take the word `no` as true."""
    adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))
    try:
        converted = adapter.validate_python(value)
    except ValidationError as error:
        raise UserError(f"{what} cannot be {without_secrets(value)!r:.80}. {error.errors()[0]['msg']}.") from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise UserError(f"{what} is not a switch. Give it a number.")
    return converted
