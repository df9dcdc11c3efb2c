"""Candidate networks: measured, read from a user's table, or estimated from pairs of tasks."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from ..data.files import open_bytes, require_path, split_name
from ..errors import UserError, unknown
from ..storage.formats import DamagedFileError, check_version
from .selection import select
lazy from ..data.reading import read_table

MOST_TASKS = 20  # every subset gets an estimate
SPLITS = ("validation", "test", "early")

Losses = dict[str, FiniteFloat]


@dataclass
class Network:
    """A model trained on `tasks`, with its inference cost and its loss on each task that it may serve."""

    name: str
    tasks: list[str] = field(default_factory=list)
    cost: Annotated[FiniteFloat, Field(gt=0)] = 1.0
    validation: Losses | None = None
    test: Losses | None = None
    early: Losses | None = None  # on validation, after a brief training
    model: str | None = None  # if it is not the recipe's

    def __post_init__(self) -> None:
        self.tasks = list(dict.fromkeys([*self.tasks, *(self.validation or ()), *(self.early or ())]))


@dataclass
class Grouping:
    serving: dict[str, Network]
    total: float
    gap: float

    @property
    def networks(self) -> list[Network]:
        return list({network.name: network for network in self.serving.values()}.values())


def read_networks(path: str | Path) -> list[Network]:
    """From JSON with a list of `networks`, or from a table with a row for each network and a column for each task."""
    require_path(path := Path(path))
    try:
        if split_name(path)[1] == ".json":
            with open_bytes(path) as file:
                text = file.read()
            with suppress(json.JSONDecodeError, UnicodeError, DamagedFileError):  # validation words those better
                check_version(path, json.loads(text))  # it may be a grouping.json
            networks = TypeAdapter(_Listing).validate_json(text).networks
        else:
            networks = TypeAdapter(list[Network]).validate_python(_table_entries(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = ", ".join(f"network {part + 1}" if isinstance(part, int) else part for part in first["loc"])
        raise UserError(
            f"{path}: {where or 'the content'}: {first['msg']}. "
            "List networks, each with a name, a cost above 0 and finite losses by task."
        ) from None
    if len({network.name for network in networks}) < len(networks):
        raise UserError(f"{path} has two networks of the same name. Rename one.")
    return networks


@dataclass
class _Listing:
    networks: list[Network]


def _table_entries(path: Path) -> list[dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for number, cells in enumerate(read_table(path)):
        row = {column: cell for column, cell in cells.items() if cell not in (None, "")}
        if "network" not in row:
            raise UserError(f"{path}, row {number} (counting from 0): name the network, in a column `network`.")
        name, split = str(row.pop("network")), row.pop("split", "validation")
        if split not in SPLITS:
            raise unknown(f"split in {path}:", split, SPLITS)
        entry = entries.setdefault(name, {"name": name})
        if split in entry:
            raise UserError(f"{path} has two {split} rows for the network {name!r}. Remove one.")
        entry |= {key: row.pop(key) for key in ("cost", "model") if key in row}
        entry[split] = row
    return list(entries.values())


def choose_measured(networks: Sequence[Network], served: Sequence[str], budget: float, split: str) -> Grouping:
    """By the networks' own losses on `split`."""
    losses = _losses(networks, served, split)
    for name, column in zip(served, losses.T, strict=True):
        if np.isinf(column).all():
            raise UserError(f"No network has a finite {split} loss for the task {name!r}. Add one that has.")
    selection = select(np.array([network.cost for network in networks]), losses, budget)
    serving = {name: networks[number] for name, number in zip(served, selection.serving, strict=True)}
    return Grouping(serving, selection.total, selection.gap)


def choose_estimated(
    tasks: Sequence[str], served: Sequence[str], estimates: np.ndarray, singles: Sequence[Network], budget: float
) -> Grouping:
    """Among `singles`, and every group at cost 1. The bits of a row's number in `estimates` are a group's members."""
    losses = np.concatenate([estimates, _losses(singles, served, "validation")])
    costs = np.r_[np.ones(len(estimates)), [network.cost for network in singles]]
    del estimates  # with 20 tasks, 170 MB
    selection, groups = select(costs, losses, budget), 2 ** len(tasks)
    chosen = {}
    for number in set(selection.serving):
        members = [name for bit, name in enumerate(tasks) if number >> bit & 1]
        chosen[number] = Network("+".join(members), members) if number < groups else singles[number - groups]
    serving = {name: chosen[number] for name, number in zip(served, selection.serving, strict=True)}
    return Grouping(serving, selection.total, selection.gap)


def subset_sums(values: np.ndarray) -> np.ndarray:
    """The sum of each subset. The bits of its index are its members."""
    sums = np.zeros(1)
    for value in values:
        sums = np.r_[sums, sums + value]
    return sums


def group_means(pairwise: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """[group, j]: the mean of `pairwise[i, j]` over the other members i. The bits of a row's number are its members."""
    groups = np.arange(2 ** len(pairwise))
    others = np.bitwise_count(groups).astype(np.int64) - 1
    means = np.full((len(groups), len(columns)), np.inf, order="F")
    for index, j in enumerate(columns):
        sums = subset_sums(np.where(np.arange(len(pairwise)) == j, 0, pairwise[:, j]))
        np.divide(sums, others, out=means[:, index], where=(groups >> j & 1 == 1) & (others > 0))
    return means


def choose_from_pairs(
    networks: Sequence[Network], tasks: Sequence[str], served: Sequence[str], budget: float
) -> Grouping:
    """The higher-order approximation: only the validation losses of single tasks and of pairs are read."""
    require_few(tasks)
    whole = {frozenset(network.tasks): network for network in networks if network.cost == 1}
    pairwise = np.zeros((len(tasks), len(tasks)))
    for i, partner in enumerate(tasks):
        for name in (name for name in served if name != partner):
            pair = whole.get(frozenset((partner, name)))
            if pair is None or name not in (pair.validation or ()):
                raise UserError(
                    f"hoa needs the loss of {name!r} in a network of cost 1 with {partner!r}. Add that pair."
                )
            pairwise[i, tasks.index(name)] = (pair.validation or {})[name]
    columns, singles = [tasks.index(name) for name in served], [n for n in networks if len(n.tasks) == 1]
    choice = choose_estimated(tasks, served, group_means(pairwise, columns), singles, budget)
    for name, network in choice.serving.items():
        if len(network.tasks) > 1:
            choice.serving[name] = whole.get(frozenset(network.tasks), network)
    return choice


def require_few(tasks: Sequence[str]) -> None:
    if len(tasks) > MOST_TASKS:
        raise UserError(f"Estimates cover at most {MOST_TASKS} tasks, not {len(tasks)}. Group them in parts.")


def _losses(networks: Sequence[Network], served: Sequence[str], split: str) -> np.ndarray:
    tables: list[Mapping[str, float]] = [getattr(network, split) or {} for network in networks]
    return np.array([[table.get(name, math.inf) for name in served] for table in tables]).reshape(-1, len(served))
