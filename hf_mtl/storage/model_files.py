"""The files of a saved model and of its results: what they are called, whether they are sound, and replacing them."""

import filecmp
import itertools
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

lazy from transformers.dynamic_module_utils import get_relative_import_files

from ..errors import UserError
from . import checksums
from .atomic_folder import STAGING, files_in, recover, staging, switch
from .card_files import CARD, RECORD, is_generated
from .checksums import Entry
from .formats import DamagedFileError, parse_json, read_json, reading

logger = logging.getLogger("hf_mtl")

MANIFEST = "hf_mtl.json"
HEADS = "heads.safetensors"
REPORT = "report.html"
REPORT_SIGNATURE = b'<meta name="generator" content="hf-mtl report">'

ADAPTER = ("adapter_config.json", "adapter_model.safetensors")  # a stock script's lies at the top
TASKS_ADAPTER = tuple(f"adapter/{name}" for name in ADAPTER)
BACKBONE = ("config.json", "model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")
NETWORK = (MANIFEST, *BACKBONE, "generation_config.json", HEADS, *TASKS_ADAPTER, *ADAPTER)
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "target_vocab.json", "source.spm", "target.spm"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
MODEL_FILES = (CARD, RECORD, *NETWORK, *TOKENIZER)
BREAKDOWN = "breakdown_results.json"  # it quotes rows, so it must never be among `MODEL_FILES`
SOURCES = "sources.json"  # it names annotators, so neither must this
RESULTS = ("trainer_state.json", BREAKDOWN, *(f"{split}_results.json" for split in ("all", "train", "eval", "test")))
_SETTINGS = ("training_args.json", "training_args.bin", "draws.jsonl")
# These describe one set of weights, and go when it goes. The model loads without them.
_OF_THE_RUN = (
    *("*trainer_state.json", "*_results.json", *_SETTINGS, "*.pt", "*.pth"),
    *("hf_mtl_identity.json", REPORT, SOURCES),
)

SAVED_HERE: set[str | None] = set()  # the checksums of the weights that this process has saved


def matching(names: Iterable[str], patterns: Collection[str]) -> set[str]:
    return {name for name in names if any(fnmatch(name, pattern) for pattern in patterns)}


def present(folder: Path, patterns: Iterable[str]) -> set[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


def weights(folder: Path) -> set[str]:
    return matching(present(folder, NETWORK), ["*.safetensors"])


def code(folder: Path) -> set[str]:
    """The Python files in the folder that a model or a tokenizer with classes of its own is loaded from."""
    found = set()
    for settings in present(folder, ("config.json", "tokenizer_config.json")):
        for classes in parse_json(folder / settings).get("auto_map", {}).values():
            for name in filter(None, [classes] if isinstance(classes, str) else classes):
                if (path := folder / f"{name.partition('.')[0]}.py").is_file() and path.parent == folder:
                    with reading(path):
                        found |= {Path(file).name for file in (path, *get_relative_import_files(path))}
    return found


# Whose they are


def written(folder: Path) -> dict[str, Entry]:
    """The files that we wrote and that are still there. Without a list of them, a run's files are known by name."""
    entries = None
    with suppress(DamagedFileError):
        entries = checksums.read(folder)
    if entries is None:
        has_model = bool(present(folder, (MANIFEST, "training_args.bin")))
        has_run = has_model or bool(present(folder, ("trainer_state.json", "checkpoint-*/trainer_state.json")))
        names = present(folder, (*NETWORK, *TOKENIZER, *_SETTINGS) * has_model)
        names |= present(folder, (*RESULTS, checksums.FILE_NAME) * has_run)
        entries = {name: Entry((folder / name).stat().st_size) for name in names}
    else:
        names = {checksums.FILE_NAME, *entries} - {CARD}
    # These say in themselves that they are ours.
    names |= {RECORD} | {CARD for _ in present(folder, [CARD]) if is_generated((folder / CARD).read_bytes())}
    names |= {REPORT for _ in present(folder, [REPORT]) if REPORT_SIGNATURE in (folder / REPORT).read_bytes()}
    # A list that came with a download must not lead to files elsewhere.
    inside = (name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts)
    return {name: entries.get(name, Entry(0)) for name in inside if (folder / name).is_file()}


def refuse_foreign(folder: Path, patterns: Iterable[str]) -> None:
    """Refuse a folder in which we would replace the user's files of these names, or load them as the model's."""
    _refuse(folder, present(folder, (*patterns, *_SETTINGS, checksums.FILE_NAME)) - written(folder).keys())


def _refuse(folder: Path, foreign: Collection[str]) -> None:
    if foreign:
        raise UserError(
            f"{folder} holds {', '.join(sorted(foreign))}, which hf_mtl did not write and will not replace. "
            "Choose another folder, or move that away."
        )


# Whether they are sound


def verify(folder: Path) -> set[str]:
    """Refuse a model of which a file is missing or damaged. Returns the names of its files."""
    recover(folder)
    manifest = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
    entries = checksums.read(folder) or {}
    if matching(entries, NETWORK):
        names = entries.keys() - matching(entries, (*_OF_THE_RUN, CARD, RECORD))
    else:
        # Before 0.3.0, an earlier run's adapter could stay behind.
        names = present(folder, (*NETWORK, *TOKENIZER)) - {*(ADAPTER + TASKS_ADAPTER if manifest else ())}
        if manifest:
            names |= {"config.json", HEADS, *TASKS_ADAPTER * bool(manifest.get("has_adapter"))}
            names |= {"model.safetensors"} if "model.safetensors.index.json" not in names else set()
            names |= {"tokenizer_config.json"} if manifest.get("has_tokenizer") else set()
    for name in sorted(names):
        checksums.verify(folder / name, entries.get(name))
    return names


# Replacing them


@contextmanager
def replacing(folder: Path, *, keep_results: bool | None = None, back_up: bool = False) -> Iterator[Path]:
    """A place to write a model to, which then takes the place of the folder's, whole or not at all.

    Args:
        folder: Where the model goes.
        keep_results: Whether the folder's scores, logs and report stay. By default, if the weights are the same.
        back_up: Keep a copy of a file of the user's that is in the way, where the default is to refuse.
    """
    if folder.parent.name == STAGING:  # part of a larger change
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with staging(folder) as staged:
        yield staged
        ours = written(folder)
        if (folder / CARD).exists() and CARD not in ours:
            (staged / CARD).unlink(missing_ok=True)
        if keep_results is None:
            keep_results = all(_same(staged / name, folder / name) for name in weights(staged))
        kept = matching(ours, _OF_THE_RUN) if keep_results else set()
        kept |= present(folder, BACKBONE) if _adapts(staged, folder) else set()
        _commit(folder, staged, ours, (ours.keys() | present(folder, NETWORK)) - kept, back_up)


def add_results(folder: Path, files: Mapping[str, bytes], *, keep_others: bool) -> None:
    """Write these beside the model, all or none."""
    with staging(folder) as staged:
        write_files(staged, files)
        ours = written(folder)
        _commit(folder, staged, ours, set() if keep_others else matching(ours, _OF_THE_RUN) - {*_SETTINGS}, True)


def write_files(staged: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (staged / name).parent.mkdir(exist_ok=True)
        (staged / name).write_bytes(content)


def _commit(folder: Path, staged: Path, ours: Mapping[str, Entry], removed: set[str], back_up: bool) -> None:
    arriving = files_in(staged)
    changed = {name for name in (*arriving, *removed, checksums.FILE_NAME) if (folder / name).exists()}
    foreign = {name for name in changed - ours.keys() if not _same(staged / name, folder / name)}
    _refuse(folder, {name for name in foreign if not back_up or (folder / name).is_dir()})
    for name in sorted(foreign):
        copies = (folder / f"{name}.{number}.bak" for number in itertools.count(1))
        copy = shutil.copy2(folder / name, next(path for path in copies if not path.exists()))
        logger.warning("%s was not written by hf_mtl, and is in the way. It is kept as %s.", folder / name, copy)
    staying = ours.keys() - removed - {checksums.FILE_NAME, REPORT}
    entries = checksums.compute(staged, arriving)
    checksums.write(staged, {name: ours[name] for name in staying} | entries)
    SAVED_HERE.update(entries[name].checksum for name in weights(staged))
    switch(folder, removed)


def _same(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _adapts(staged: Path, folder: Path) -> bool:
    """Whether the new model is only an adapter, for the one that lies in the folder."""
    base = (staged / ADAPTER[0]).is_file() and parse_json(staged / ADAPTER[0]).get("base_model_name_or_path")
    return bool(base) and Path(str(base)).resolve() == folder.resolve()
