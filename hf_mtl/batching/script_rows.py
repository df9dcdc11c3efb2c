"""A script's dataset, of whose rows and batches nothing is known."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from transformers import set_seed

from ..tasks import Task
from .collating import Collator, fetch
from .sources import DataSource

_FINGERPRINTED_ROWS = 256  # reading a row may be as dear as decoding an image


@dataclass
class ScriptBatch:
    """What the script's collator made of some rows."""

    inputs: Mapping[str, Any]

    @property
    def lengths(self) -> np.ndarray:
        """Of the rows' tokens, or 1 if they have none."""
        mask, ids = self.inputs.get("attention_mask"), self.inputs.get("input_ids")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return mask.sum(1).numpy(force=True)
        return np.full(ids.shape[:-1].numel(), ids.shape[-1]) if isinstance(ids, Tensor) else np.ones(1, np.int64)


@dataclass
class ScriptRows:
    dataset: Any
    collator: Collator
    keeping_random_state: Callable[[], AbstractContextManager[None]]

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, index: np.ndarray) -> ScriptBatch:
        return ScriptBatch(self.collator(fetch(self.dataset, index.tolist())))

    def fingerprint(self) -> str:
        """Of evenly spaced rows."""
        index = np.unique(np.linspace(0, len(self) - 1, _FINGERPRINTED_ROWS).astype(int))
        with self.keeping_random_state():
            set_seed(0)  # the dataset may augment its rows
            return hashlib.sha256(b"|".join(_contents(fetch(self.dataset, index.tolist())))).hexdigest()


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for part in value:
            yield from _contents(part)
    elif isinstance(value, Tensor):
        yield value.float().numpy(force=True).tobytes()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):  # another object's `repr` may hold its address
        yield repr(value).encode()


class ScriptSource(DataSource):
    """Its labels cannot be read."""

    @cached_property
    def labelled_rows(self) -> np.ndarray:
        return np.arange(len(self.rows))

    def prior_loss(self, task: Task) -> float:
        raise task.error(
            "loss_scaling 'prior' and the signal 'learnability' need the loss of a guess that ignores the input, which "
            "is not known for a script's own loss. Choose another, such as 'initial' or 'gain'."
        )
