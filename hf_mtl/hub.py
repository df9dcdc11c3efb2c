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
from .redaction import is_secret, masked
from .reporting.card import with_repo_id
from .storage import model_files
from .storage.card_files import CARD, RECORD, is_generated
from .storage.formats import parse_json
from .storage.model_files import ADAPTER, MANIFEST, MODEL_FILES, TOKENIZER

logger = logging.getLogger("hf_mtl")

DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "trust_remote_code")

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


def holds_run(repo_id: str, trust_remote_code: bool = False, **options: Any) -> bool:
    """Whether the repository has heads, and is not merely a backbone. `options` are `hf_hub_download`'s."""
    try:
        HfApi().hf_hub_download(repo_id, MANIFEST, **options)
    except EntryNotFoundError, HfHubHTTPError:  # if it cannot be reached, loading the backbone says so
        return False
    return True


def local_folder(source: str | os.PathLike[str], trust_remote_code: bool = False, **options: Any) -> Path:
    """The folder itself, or the cached model files of a Hub id. `options` are `snapshot_download`'s."""
    if not is_remote(source):
        return Path(source)
    wanted = [name for name in MODEL_FILES if name not in ADAPTER] + ["*.py"] * bool(trust_remote_code)
    try:
        folder = Path(HfApi().snapshot_download(str(source), allow_patterns=wanted, **options))
    except OSError as error:
        raise UserError(
            f"{source} is no folder, and cannot be fetched from the Hub ({_reason(error)}). Check the id and the "
            "revision. For a private model, log in with `hf auth login` or give a token."
        ) from error
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{source} holds no hf_mtl model (no {MANIFEST}). Load it with transformers.")
    for key, value in parse_json(folder / "config.json").items():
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
        if private and not api.model_info(repo_id).private:  # `private` means nothing to a repository that exists
            raise UserError(
                f"{repo_id} exists and is public, so nothing is uploaded. Make it private in its settings on the Hub, "
                "or name another repository."
            )
        if revision and revision != "main" and not revision.startswith("refs/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
    except UserError:
        raise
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
    """Upload a run's or an export's model files in one commit. `retry` is the advice if that fails."""
    folder = Path(folder)
    names = _model_files(folder)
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
            files[CARD] = with_repo_id(card, repo_id, revision)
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
        if isinstance(error, UserError) and not isinstance(error, UploadError):  # trying again would not help
            raise
        flags = ["--private"] * bool(private) + ["--branch", str(revision)] * bool(revision)
        command = shlex.join(["hf-mtl", "push", str(folder), repo_id, *flags])
        retry = retry or f"The model is safe in {folder}. To try again, run: {command}"
        raise UploadError(f"The upload to {repo_id} failed ({_reason(error.__cause__ or error)}). {retry}") from error


def _model_files(folder: Path) -> list[str]:
    """The model's own, once they are found sound. A stock script may have saved its tokenizer beside them."""
    names = model_files.matching(model_files.verify(folder), MODEL_FILES)
    tokenizer = () if MANIFEST in names or "tokenizer_config.json" in names else TOKENIZER
    return sorted(names | model_files.code(folder) | model_files.present(folder, (CARD, RECORD, *tokenizer)))


def _public(path: Path) -> Path | bytes:
    """The file, without paths and secrets that libraries note in their settings, or metrics, which may be scripts."""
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

    return {key: value for key, value in settings.items() if not (is_path(key, value) or is_secret(key, value))}


def _reason(error: BaseException) -> str:
    return masked(" ".join(str(error).split()))[:300] or type(error).__name__
