"""Models on the hub. A checkpoint is identified by the hub's own checksums, and downloaded only when its turn comes."""

import shutil
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from tf_train.checkpoints.conversion import Conversion
from tf_train.checkpoints.tensor_names import first_wrapped
from tf_train.checkpoints.weights import (
    SMALL_FILES,
    copy_small_files,
    has_all_weights,
    has_weights,
    tensor_shapes,
    weight_files,
)
from tf_train.data.hub_errors import HubUnavailable, ask_hub, no_network
from tf_train.errors import UserError

_FILES_AT_ONCE = 8
_LISTING_SECONDS = 10


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None

    @classmethod
    def of(cls, name: str) -> "HubName":
        repo, _, revision = name.partition("@")
        return cls(repo, revision or None)

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


@dataclass(frozen=True)
class Download:
    """A `WeightSource` on the hub."""

    hub: HubName  # at a commit
    small_files: Path
    files: tuple[str, ...]
    digests: tuple[str, ...]
    size: int
    pickled: bool

    def write(self, folder: Path, dtype: str) -> None:
        copy_small_files(self.small_files, folder)
        for name in self.files:
            ask_hub(self.hub.repo, partial(_download, self.hub, name, local_dir=folder))
        if self.pickled or _has_wrapped_names(folder):
            (originals := folder / "originals").mkdir()
            files = tuple((folder / name).rename(originals / name) for name in self.files)
            Conversion(self.hub.repo, self.small_files, files).write(folder, dtype)
            shutil.rmtree(originals)


@dataclass(frozen=True)
class FailedDownload:
    """Stands for weights that a run knows and cannot fetch, which matters only if they have outcomes to give."""

    cause: str
    size: int = 0

    def write(self, folder: Path, dtype: str) -> None:
        raise UserError(self.cause)


def _has_wrapped_names(folder: Path) -> bool:
    with suppress(UserError):  # a damaged file is named by whoever asked for it
        return first_wrapped(tensor_shapes(folder)) is not None
    return False


def cached_config_folder(hub: HubName) -> Path | None:
    """ValueError if the name is no hub id."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(hub.repo, "config.json", revision=hub.revision)
    return Path(config).parent if isinstance(config, str) else None


def download_model(name: str, commit: str | None, key: str) -> Path:
    """Into the hub's cache, where it stays. As in transformers, config.json decides which commit a name means."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    named = HubName.of(name)
    hub = HubName(named.repo, commit or named.revision)

    def download() -> Path:
        try:
            if not cached_config_folder(hub):
                _header(hub, "config.json")  # a download would wait in silence for as long as a busy hub says
            folder = _download(hub, "config.json").parent
        except RemoteEntryNotFoundError:
            raise UserError(f"{key}={name} has no config.json. If it is an adapter, set {key}= to its base.") from None
        pinned = HubName(hub.repo, folder.name)
        unlisted: tuple[type[Exception], ...] = (*no_network(), HfHubHTTPError)
        try:
            files = HfApi().model_info(pinned.repo, revision=pinned.revision, timeout=_LISTING_SECONDS).siblings
        except unlisted:
            if not has_all_weights(folder):
                raise
            return folder
        for patterns in (SMALL_FILES, ["model*.safetensors"]):  # so a folder that has its weights is whole
            _download_listed(pinned, patterns, [file.rfilename for file in files or ()])
        return folder

    return ask_hub(f"{key}={name}", download)


def revisions(repo: str, known: Collection[HubName] = ()) -> list[str]:
    """The names of its branches and tags, and of those that a run has `known`, whatever the hub now says."""
    own = [each for each in known if each.repo == repo]
    try:
        listed = ask_hub(repo, partial(_listed_revisions, repo))
    except HubUnavailable:
        if not own:
            raise
        listed = []
    return sorted({*listed, *(each.revision for each in own if each.revision)})


def _listed_revisions(repo: str) -> list[str]:
    """With no network, those in the cache."""
    from huggingface_hub import HfApi
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.file_download import repo_folder_name

    try:
        found = HfApi().list_repo_refs(repo)
    except no_network():
        cached = Path(HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "refs")
        if not cached.is_dir():
            raise
        return sorted(path.name for path in cached.iterdir())
    return sorted({ref.name for ref in (*found.branches, *found.tags)})


def look_up(hub: HubName) -> tuple[Path, Download | None]:
    """The folder with its config and tokenizer, and its weights unless the cache has them there too."""
    return ask_hub(str(hub), partial(_look_up, hub))


def _look_up(hub: HubName) -> tuple[Path, Download | None]:
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(hub.repo, revision=hub.revision, files_metadata=True)
    except no_network():
        with suppress(FileNotFoundError):
            folder = _cached_folder(hub)
            if has_weights(folder) or has_weights(folder, pickled=True):
                return folder, None
        raise
    pinned, listed = HubName(hub.repo, info.sha), {file.rfilename: file for file in info.siblings or ()}
    _download_listed(pinned, SMALL_FILES, listed)
    folder = _cached_folder(pinned)
    for pickled in (False, True):
        paths = weight_files(folder, pickled)
        if all(path.name in listed for path in paths):
            if has_all_weights(folder, pickled):
                return folder, None
            digests, sizes = zip(*(_describe(pinned, listed[path.name]) for path in paths), strict=True)
            size = sum(sizes) * (1 + pickled)
            return folder, Download(pinned, folder, tuple(path.name for path in paths), digests, size, pickled)
    raise UserError(f"{hub} has no {weight_files(folder)[0].name}, nor any other weights that transformers loads.")


def _describe(pinned: HubName, file: Any) -> tuple[str, int]:
    """A file's checksum and size. Some mirrors list neither, and different weights must never look alike."""
    if (digest := file.lfs.sha256 if file.lfs else file.blob_id) and file.size:
        return digest, file.size
    header = _header(pinned, file.rfilename)
    return header.etag or f"{pinned}/{file.rfilename}", header.size or 0


def _header(hub: HubName, file: str) -> Any:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    return get_hf_file_metadata(hf_hub_url(hub.repo, file, revision=hub.revision))


def _download(hub: HubName, file: str, **options: Any) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(hub.repo, file, revision=hub.revision, **options))


def _download_listed(pinned: HubName, patterns: list[str], listed: Iterable[str]) -> None:
    """Not as a snapshot: a busy hub makes the client return whatever part of one is in its cache."""
    wanted = [file for file in listed if "/" not in file and any(fnmatch(file, pattern) for pattern in patterns)]
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(partial(_download, pinned), wanted))


def _cached_folder(hub: HubName) -> Path:
    from huggingface_hub import snapshot_download

    patterns: dict[str, Any] = {"allow_patterns": SMALL_FILES, "ignore_patterns": "*/*"}
    return Path(snapshot_download(hub.repo, revision=hub.revision, local_files_only=True, **patterns))
