"""One self-contained HTML page about a folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from ..data.writing import check_folder
from ..errors import UserError
from ..storage.atomic_folder import recover
from ..storage.atomic_write import write_atomically
from ..storage.checkpoint_folders import complete_checkpoints
from ..storage.formats import parse_json, read_json
from ..storage.model_files import BREAKDOWN, MANIFEST, REPORT, REPORT_SIGNATURE, SOURCES, written
from .card import Record
from .sections import (
    Section,
    audit_sections,
    baseline_sections,
    breakdown_sections,
    comparison_sections,
    grouping_sections,
    run_sections,
    source_sections,
)
lazy from ..data.reading import read_batches

_STATE = "trainer_state.json"
_AUDIT = ".summary.json"  # after the name of its file of suspects
_SUSPECTS = 20


def report(run: str | Path, output: str | Path | None = None) -> Path:
    """Describe the run, comparison, grouping and audit that a folder holds. Returns the page's path."""
    folder = Path(run)
    page = folder / REPORT if output is None else Path(output)
    if page.exists() and not (page.is_file() and REPORT_SIGNATURE in page.read_bytes()):
        raise UserError(f"{page} exists and is not an earlier report. Move it, or choose another output.")
    recover(folder)
    try:
        sections = list(_sections(folder))
    except UserError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"The results in {folder} are not as hf-mtl wrote them ({error!r}). Restore them, or make them again."
        ) from error
    if not sections:
        raise UserError(
            f"{folder} holds no {_STATE}, comparison.json, grouping.json or audit. Name the output_dir of train, "
            "compare or group. In Python, call trainer.save_state() first."
        )
    check_folder(page.parent)
    page.parent.mkdir(parents=True, exist_ok=True)
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.tests["numeric"] = re.compile(r"[-+\d.,%± ]*").fullmatch
    write_atomically(page, environment.get_template("page.html").render(title=folder.resolve().name, sections=sections))
    return page


def _sections(folder: Path) -> Iterator[Section]:
    if comparison := _read(folder / "comparison.json"):
        yield from comparison_sections(comparison)
    if grouping := _read(folder / "grouping.json"):
        yield from grouping_sections(grouping)
    saved = folder if (folder / _STATE).exists() else [folder, *complete_checkpoints(folder)][-1]
    if state := _read(saved / _STATE):
        files = ("all_results.json", "training_args.json", MANIFEST)
        scores, *curves = run_sections(state, *(_read(saved / name) for name in files))
        yield from (scores, *baseline_sections(Record.read(saved)), *curves)
        yield from breakdown_sections(_read(saved / BREAKDOWN))
        yield from source_sections(parse_json(saved / SOURCES) if SOURCES in written(saved) else {})
    for path in sorted(folder.glob(f"?*{_AUDIT}")):
        if "confusions" in (summary := _read(path)):
            rows = path.with_name(path.name.removesuffix(_AUDIT))
            yield from audit_sections(rows.name, summary, next(read_batches(rows, _SUSPECTS)) if rows.exists() else {})


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
