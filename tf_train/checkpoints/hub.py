"""Models on the hub. A checkpoint is identified by the hub's own checksums, and downloaded only when its turn comes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf_train.checkpoints.conversion import Conversion
from tf_train.checkpoints.weights import SMALL_FILES, copy_small_files, weight_files
from tf_train.errors import UserError, first_line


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
    """A supply."""

    hub: HubName  # at a commit
    small_files: Path
    files: tuple[str, ...]
    digests: tuple[str, ...]
    size: int
    pickled: bool

    def write(self, folder: Path, dtype: str) -> None:
        from huggingface_hub import hf_hub_download

        target = folder / "pickled" if self.pickled else folder
        copy_small_files(self.small_files, target)
        with _explaining(self.hub.repo):
            for name in self.files:
                hf_hub_download(self.hub.repo, name, revision=self.hub.revision, local_dir=target)
        if self.pickled:
            Conversion(self.hub.repo, target, tuple(target / name for name in self.files)).write(folder, dtype)


def download_model(name: str, commit: str | None, key: str) -> Path:
    """Into the hub's cache, where it stays. As in transformers, config.json decides which commit a name means."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    hub, patterns = HubName.of(name), [*SMALL_FILES, "model*.safetensors"]
    with _explaining(f"{key}={name}"):
        try:
            folder = Path(hf_hub_download(hub.repo, "config.json", revision=commit or hub.revision)).parent
        except RemoteEntryNotFoundError:
            raise UserError(f"{key}={name} has no config.json. If it is an adapter, set {key}= to its base.") from None
        pinned = HubName(hub.repo, folder.name)
        unlisted: tuple[type[Exception], ...] = (*_no_network(), HfHubHTTPError)
        try:
            return _snapshot(pinned, patterns)
        except unlisted:  # a cache that transformers filled has no list of the files
            if not all(path.exists() for path in weight_files(folder)):
                raise
            return _snapshot(pinned, patterns, local_files_only=True)


def revisions(repo: str) -> list[str]:
    """The names of its branches and tags, or with no network, of those in the cache."""
    from huggingface_hub import HfApi
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.file_download import repo_folder_name

    with _explaining(repo):
        try:
            found = HfApi().list_repo_refs(repo)
        except _no_network():
            cached = Path(HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "refs")
            if not cached.is_dir():
                raise
            return sorted(path.name for path in cached.iterdir())
    return sorted({ref.name for ref in (*found.branches, *found.tags)})


def look_up(hub: HubName) -> tuple[Path, Download | None]:
    """The folder with its config and tokenizer, and its weights unless the cache has them there too."""
    from huggingface_hub import HfApi

    with _explaining(str(hub)):
        try:
            info = HfApi().model_info(hub.repo, revision=hub.revision, files_metadata=True)
        except _no_network():
            with suppress(FileNotFoundError):
                return _snapshot(hub, SMALL_FILES, local_files_only=True), None
            raise
        pinned = HubName(hub.repo, info.sha)
        folder = _snapshot(pinned, SMALL_FILES)
    listed = {file.rfilename: file for file in info.siblings or ()}
    for pickled in (False, True):
        paths = weight_files(folder, pickled)
        if all(path.name in listed for path in paths):
            if all(path.exists() for path in paths):
                return folder, None
            digests, sizes = zip(*(_describe(pinned, listed[path.name]) for path in paths), strict=True)
            size = sum(sizes) * (1 + pickled)
            return folder, Download(pinned, folder, tuple(path.name for path in paths), digests, size, pickled)
    raise UserError(f"{hub} has no {weight_files(folder)[0].name}, nor any other weights that transformers loads.")


def _describe(pinned: HubName, file: Any) -> tuple[str, int]:
    """A file's checksum and size. Some mirrors list neither, and different weights must never look alike."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if (digest := file.lfs.sha256 if file.lfs else file.blob_id) and file.size:
        return digest, file.size
    with _explaining(str(pinned)):
        header = get_hf_file_metadata(hf_hub_url(pinned.repo, file.rfilename, revision=pinned.revision))
    return header.etag or f"{pinned}/{file.rfilename}", header.size or 0


def _snapshot(hub: HubName, patterns: list[str], **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(hub.repo, revision=hub.revision, allow_patterns=patterns, ignore_patterns="*/*", **options)
    )


def _no_network() -> tuple[type[Exception], ...]:
    import httpx
    from huggingface_hub.errors import OfflineModeIsEnabled

    return OfflineModeIsEnabled, httpx.TransportError


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub client raises its own errors, httpx's and the system's
        raise UserError(
            f"{name} is not a folder, and cannot be fetched from the hub: {first_line(error).rstrip('.')}. "
            "Check the name and the network, log in if the model is gated, or start a folder's name with ./ instead."
        ) from None
