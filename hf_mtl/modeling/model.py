"""The model that users hold: the network, with its files and what probes have found out about it."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import compat
from ..batching.packing import PackedBatch
from ..tasks import Task, TaskKind
from . import exporting, probe, sharing, storage
from .families import family
from .network import HeadOutput, MultiTaskNetwork
from .padded import Padding


class MultiTaskModel(MultiTaskNetwork):
    """A shared backbone with one head for each task, which can be saved, exported and uploaded."""

    @classmethod
    def from_pretrained(
        cls, source: str | PathLike[str], *, kinds: Sequence[TaskKind] = (), **hub_options: Any
    ) -> MultiTaskModel:
        """Reload a saved run or checkpoint. `kinds` supplies the task kinds that are not built in.

        `source` is a folder, or a Hub id with `revision`, `token`, `cache_dir` or `local_files_only`.
        """
        return storage.load(cls, source, kinds, **hub_options)

    def save_pretrained(self, folder: str | PathLike[str], state_dict: Mapping[str, Tensor] | None = None) -> None:
        storage.save(Path(folder), self, state_dict or self.state_dict())

    def export(self, folder: str | PathLike[str], tasks: Sequence[str] | None = None) -> dict[str, Path]:
        """Write a stock transformers checkpoint for each task, into `folder/<task>/`."""
        return exporting.export(Path(folder), self, tasks)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the model and its card. The options are `token`, `private`, `revision` and `commit_message`."""
        return sharing.push_model(self, repo_id, **options)

    def push_exports(self, prefix: str, tasks: Sequence[str] | None = None, **options: Any) -> dict[str, Any]:
        """Upload each task's export to the repository `<prefix>-<task>`, with `push_to_hub`'s options."""
        return sharing.push_exports(self, prefix, tasks, **options)

    # Batching

    @property
    def can_pack(self) -> bool:
        """Whether a packed pass gives the stock models' answers."""
        # A packed pass may read a layer's weights from outside it, where FSDP has not gathered them.
        if family(self.backbone) is None or compat.is_fsdp_managed(self):
            return False
        return probe.cached(self, "packing", lambda: probe.packs_exactly(self))

    def padding(self, task: Task) -> Padding:
        """The fastest way, short of packing, to batch the task's rows without changing their answers."""
        return probe.cached(self, probe.cache_key(task), lambda: probe.exact_padding(self, task))

    def probe_batching(self) -> None:
        """Find out now what the first batch would otherwise wait for."""
        for task in () if self.can_pack else self.tasks:
            self.padding(task)

    def __call__(self, packed: PackedBatch, *args: Any, **kwargs: Any) -> list[HeadOutput]:
        if self._packed_pass is None and "padding" not in kwargs:
            for name in (name for part in packed.parts for name in part.tasks):
                self.padding(self.task(name))  # a probe must not begin inside a pass that FSDP has begun
        return super().__call__(packed, *args, **kwargs)
