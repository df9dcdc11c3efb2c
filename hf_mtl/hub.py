"""Move a model's files to and from the Hugging Face Hub, and no others."""

import json
import logging
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import filter_repo_objects, validate_repo_id

from .errors import UserError
from .reporting.card import CARD, RECORD, addressed, is_generated
from .run_folder import HEADS, MANIFEST

logger = logging.getLogger("hf_mtl")

_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_RUN_FILES = (
    *(CARD, RECORD, MANIFEST, "config.json", "generation_config.json"),
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *(HEADS, *(f"adapter/{name}" for name in _ADAPTER)),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "target_vocab.json", "source.spm", "target.spm"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
MODEL_FILES = (*_RUN_FILES, *_ADAPTER)  # a stock script's adapter lies at the top

DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")

Token = str | bool | None


class UploadError(UserError):
    """The Hub did not take an upload."""


def is_hub_id(name: object) -> bool:
    """A well-formed id, of which nothing is a path here: beside a folder `runs`, `runs/typo` is a path."""
    if not isinstance(name, str) or os.path.exists(name.partition("/")[0]):
        return False
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


# Downloading


def is_remote(source: object) -> bool:
    """Whether a saved run of this name is looked for on the Hub, where each has an owner."""
    return is_hub_id(source) and "/" in str(source)


def holds_run(repo_id: str, **options: Any) -> bool:
    """Whether the repository has heads, and is not merely a backbone. `options` are `hf_hub_download`'s."""
    try:
        HfApi().hf_hub_download(repo_id, MANIFEST, **options)
    except EntryNotFoundError, HfHubHTTPError:  # if it cannot be reached, loading the backbone says so
        return False
    return True


def local_folder(source: str | os.PathLike[str], **options: Any) -> Path:
    """The folder itself, or the cached model files of a Hub id. `options` are `snapshot_download`'s."""
    if not is_remote(source):
        return Path(source)
    try:
        folder = Path(HfApi().snapshot_download(str(source), allow_patterns=list(_RUN_FILES), **options))
    except OSError as error:
        raise UserError(
            f"{source} is no folder, and cannot be fetched from the Hub ({_reason(error)}). Check the id and the "
            "revision. For a private model, log in with `hf auth login` or give a token."
        ) from error
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{source} holds no hf_mtl model (no {MANIFEST}). Load it with transformers.")
    for key, value in json.loads((folder / "config.json").read_bytes()).items():
        if "implementation" in key and "/" in str(value):  # transformers would fetch and run that kernel
            raise UserError(f"{source} names remote code in config.json ({key}). Download it, and remove that key.")
    return folder


# Uploading


def check_target(repo_id: str, token: Token) -> None:
    """Refuse what can be known to fail without asking the Hub."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UserError(f"{repo_id!r} cannot name a Hub repository. Choose another id. {error}") from None
    if token is False or not ((isinstance(token, str) and token) or get_token()):
        raise UserError("Uploading needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")


def create_repository(repo_id: str, *, token: Token, private: bool | None, revision: str | None) -> str:
    """Make the repository and the branch unless they exist, and return the id with its owner."""
    check_target(repo_id, token)
    api = HfApi(token=token)
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision and revision != "main" and not revision.startswith("refs/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
    except Exception as error:  # the client's network errors share no base class
        raise UploadError(
            f"Cannot open the Hub repository {repo_id} ({_reason(error)}). Check the id, the connection, and that "
            "the token may write there."
        ) from error
    return repo_id


def upload(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    token: Token = None,
    private: bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    retry: str | None = None,
) -> CommitInfo:
    """Upload a run's or an export's `MODEL_FILES` in one commit. `retry` is the advice if that fails."""
    folder = Path(folder)
    names = [path.relative_to(folder).as_posix() for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]
    if not any(name.endswith(".safetensors") for name in names):
        raise UserError(f"{folder} holds no saved model. Give a finished run's output_dir, or one task's export.")
    check_target(repo_id, token)
    api = HfApi(token=token)
    try:
        repo_id = create_repository(repo_id, token=token, private=private, revision=revision)
        remote = set(
            filter_repo_objects(api.list_repo_files(repo_id, revision=revision), allow_patterns=[*MODEL_FILES])
        )
        files = {name: _public(folder / name) for name in names}
        if CARD in files and is_generated(card := (folder / CARD).read_bytes()):
            files[CARD] = addressed(card, repo_id, revision)
            if CARD in remote and not is_generated(
                Path(api.hf_hub_download(repo_id, CARD, revision=revision)).read_bytes()
            ):
                logger.warning("%s keeps its own %s. Delete it there to get a generated card.", repo_id, CARD)
                del files[CARD]
        # An earlier model's weights or tokenizer files would be loaded in place of these.
        stale = [CommitOperationDelete(name) for name in sorted(remote - {*names, CARD})]
        operations: list[Any] = [*stale, *(CommitOperationAdd(name, content) for name, content in files.items())]
        return api.create_commit(
            repo_id, operations, commit_message=commit_message or "Upload model", revision=revision
        )
    except Exception as error:  # as in `create_repository`
        flags = ["--private"] * bool(private) + ["--branch", str(revision)] * bool(revision)
        command = shlex.join(["hf-mtl", "push", str(folder), repo_id, *flags])
        retry = retry or f"The model is safe in {folder}. To try again, run: {command}"
        raise UploadError(f"The upload to {repo_id} failed ({_reason(error.__cause__ or error)}). {retry}") from error


def _public(path: Path) -> Path | bytes:
    """The file, without the paths that libraries note in their settings, and without metrics, which may be scripts."""
    if path.name == MANIFEST:
        settings = json.loads(path.read_bytes())
        settings["tasks"] = [task | {"metric": None} for task in settings["tasks"]]
    elif path.name.endswith("config.json"):
        settings = json.loads(path.read_bytes(), object_hook=_without_paths)
    else:
        return path
    return json.dumps(settings, indent=2).encode()


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    def is_path(key: str, value: Any) -> bool:
        if key.endswith("name_or_path"):
            return isinstance(value, str) and not is_hub_id(value)
        return isinstance(value, str) and key.endswith(("_file", "_path", "_dir"))

    return {key: value for key, value in settings.items() if not is_path(key, value)}


def _reason(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
