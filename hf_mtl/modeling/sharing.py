"""Upload a model that is in memory, whole or as one stock checkpoint for each task."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from .. import hub
from . import exporting, storage
from .network import MultiTaskNetwork

_RETRY = "The model is unchanged. To try again, repeat the call or command."


def push_model(model: MultiTaskNetwork, repo_id: str, **options: Any) -> CommitInfo:
    hub.check_target(repo_id, options.get("token"))
    with tempfile.TemporaryDirectory() as folder:
        storage.save(Path(folder), model, model.state_dict())
        return hub.upload(folder, repo_id, retry=_RETRY, **options)


def push_exports(
    model: MultiTaskNetwork, prefix: str, tasks: Sequence[str] | None, **options: Any
) -> dict[str, CommitInfo]:
    targets = {task.name: f"{prefix}-{task.name}" for task in (map(model.task, tasks) if tasks else model.tasks)}
    for repo_id in targets.values():
        hub.check_target(repo_id, options.get("token"))
    for repo_id in targets.values() if options.get("private") else ():  # if one is public, none is uploaded
        hub.create_repository(repo_id, token=options.get("token"), private=True, revision=None)
    commits = {}
    for name, repo_id in targets.items():
        with tempfile.TemporaryDirectory() as folder:  # one copy of the backbone on disk at a time
            commits[name] = hub.upload(
                exporting.export(Path(folder), model, [name])[name], repo_id, retry=_RETRY, **options
            )
    return commits
